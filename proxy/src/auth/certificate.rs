//! The user that a verified client certificate names.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use http::{HeaderName, HeaderValue};
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate};

use super::identity::{AUTHENTICATED, CREDENTIAL_ID, UserInfo};

/// The attribute of a subject that holds a user's uid.
const UID_OID: &str = "1.3.6.1.4.1.57683.2";
const ID_HEADER: &str = "impersonate-extra-authentication.kubernetes.io%2fcredential-id";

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

    /// Whom an apiserver of version 1.`minor` would see in the certificate.
    pub(super) fn info(&self, minor: u32) -> UserInfo {
        let mut groups = self.groups.clone();
        let is_classed = |it: &String| it == AUTHENTICATED || it == "system:unauthenticated";
        if self.name != "system:anonymous" && !groups.iter().any(is_classed) {
            groups.push(AUTHENTICATED.to_owned());
        }
        let uid = self.uids.first().filter(|_| minor >= 33);
        let id =
            (minor >= 32).then(|| (CREDENTIAL_ID.to_owned(), vec![self.credential_id.clone()]));
        UserInfo {
            username: self.name.clone(),
            uid: uid.cloned().unwrap_or_default(),
            groups,
            extra: id.into_iter().collect(),
        }
    }

    /// The headers that make it see that user. `None` if it would refuse the certificate, or a
    /// header cannot hold one of the names exactly.
    pub(super) fn impersonation(&self, minor: u32) -> Option<Vec<(HeaderName, HeaderValue)>> {
        if minor >= 33 && (self.uids.len() > 1 || self.uids.iter().any(String::is_empty)) {
            return None;
        }
        let user = self.info(minor);
        let uid = Some(&user.uid).filter(|it| !it.is_empty());
        // Naming a group also stops the apiserver from adding those of a ServiceAccount.
        std::iter::once(("impersonate-user", &user.username))
            .chain(user.groups.iter().map(|it| ("impersonate-group", it)))
            .chain(uid.map(|it| ("impersonate-uid", it)))
            .chain(user.extra.values().flatten().map(|it| (ID_HEADER, it)))
            .map(|(name, value)| {
                let header = HeaderValue::from_bytes(value.as_bytes()).ok();
                let exact = header.filter(|_| value.trim() == value)?;
                Some((HeaderName::from_static(name), exact))
            })
            .collect()
    }
}
