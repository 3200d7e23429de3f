//! The user that a verified client certificate names.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use http::{HeaderName, HeaderValue};
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate};

/// The attribute of a subject that holds a user's uid.
const UID_OID: &str = "1.3.6.1.4.1.57683.2";
const CREDENTIAL_ID: &str = "impersonate-extra-authentication.kubernetes.io%2fcredential-id";

#[derive(Clone)]
pub enum ClientCertificate {
    Absent,
    Invalid,
    Valid(Arc<CertificateUser>),
}

#[derive(Debug)]
pub struct CertificateUser {
    name: String,
    groups: Vec<String>,
    uids: Vec<String>,
    credential_id: String,
}

impl ClientCertificate {
    /// Of a certificate whose chain has been verified.
    pub fn read(der: &[u8]) -> Self {
        match CertificateUser::read(der) {
            // It names nobody, and the apiserver goes on as if there were none.
            Some(user) if user.name.is_empty() => Self::Absent,
            Some(user) => Self::Valid(Arc::new(user)),
            None => Self::Invalid,
        }
    }
}

impl CertificateUser {
    /// `None` if one of its names is no text.
    fn read(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let subject = certificate.subject();
        let text = |part: &AttributeTypeAndValue<'_>| Some(part.as_str().ok()?.to_owned());
        let uids = subject
            .iter_attributes()
            .filter(|part| part.attr_type().to_id_string() == UID_OID);
        let hash = digest(&SHA256, der);
        let hex: Vec<_> = hash.as_ref().iter().map(|b| format!("{b:02x}")).collect();
        Some(Self {
            name: subject
                .iter_common_name()
                .last()
                .map_or(Some(String::new()), text)?,
            groups: subject
                .iter_organization()
                .map(text)
                .collect::<Option<_>>()?,
            uids: uids.map(text).collect::<Option<_>>()?,
            credential_id: format!("X509SHA256={}", hex.concat()),
        })
    }

    /// The headers that make an apiserver of version 1.`minor` see whom it would see in the
    /// certificate. `None` if it would refuse it, or a header cannot hold one of the names exactly.
    pub(super) fn impersonation(&self, minor: u32) -> Option<Vec<(HeaderName, HeaderValue)>> {
        // Naming a group also stops the apiserver from adding those of a ServiceAccount.
        let groups = self.groups.iter().map(String::as_str);
        let added = match self.name.as_str() {
            "system:anonymous" => None,
            _ if groups
                .clone()
                .any(|it| matches!(it, "system:authenticated" | "system:unauthenticated")) =>
            {
                None
            }
            _ => Some("system:authenticated"),
        };
        let groups = groups.chain(added);
        let uid = match &self.uids[..] {
            _ if minor < 33 => None,
            [] => None,
            [uid] if !uid.is_empty() => Some(uid.as_str()),
            _ => return None,
        };
        let credential_id = (minor >= 32).then_some(self.credential_id.as_str());
        std::iter::once(("impersonate-user", self.name.as_str()))
            .chain(groups.map(|group| ("impersonate-group", group)))
            .chain(uid.map(|uid| ("impersonate-uid", uid)))
            .chain(credential_id.map(|id| (CREDENTIAL_ID, id)))
            .map(|(name, value)| {
                let header = HeaderValue::from_bytes(value.as_bytes()).ok();
                let exact = header.filter(|_| value.trim() == value)?;
                Some((HeaderName::from_static(name), exact))
            })
            .collect()
    }
}
