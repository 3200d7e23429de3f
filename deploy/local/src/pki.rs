//! A certificate authority, and the certificates it signs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, SigningKey,
};
use yasna::models::ObjectIdentifier;

use crate::Scratch;

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const ORGANIZATION: &[u64] = &[2, 5, 4, 10];
/// The subject's place among the fields of a TBSCertificate (RFC 5280, 4.1).
const SUBJECT_FIELD: usize = 5;

/// A certificate with its private key, as PEM text and as files.
#[derive(Clone, Debug)]
pub struct Certificate {
    /// The certificate.
    pub cert_pem: String,
    /// The private key.
    pub key_pem: String,
    /// The certificate's file.
    pub cert_file: PathBuf,
    /// The private key's file.
    pub key_file: PathBuf,
}

/// A self-signed certificate authority.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    file: PathBuf,
    scratch: Arc<Scratch>,
}

impl Authority {
    /// Makes an authority that keeps its files in `scratch`.
    pub fn new(name: &str, scratch: &Arc<Scratch>) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![
            KeyUsagePurpose::KeyCertSign,
            KeyUsagePurpose::DigitalSignature,
        ];
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let file = scratch.write("ca.crt", issuer.pem())?;
        Ok(Self {
            issuer,
            file,
            scratch: scratch.clone(),
        })
    }

    /// The authority's certificate.
    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// The file that holds the authority's certificate.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// A serving certificate for `localhost`, `127.0.0.1` and `other_names`.
    pub fn serving(&self, other_names: &[&str]) -> Result<Certificate> {
        let names = ["localhost", "127.0.0.1"].iter().chain(other_names);
        let mut params =
            CertificateParams::new(names.map(|name| name.to_string()).collect::<Vec<_>>())?;
        // etcd dials itself with its serving certificate.
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        self.issue(params, "localhost", &[])
    }

    /// A client certificate that Kubernetes reads as `user` in `groups`.
    pub fn client(&self, user: &str, groups: &[&str]) -> Result<Certificate> {
        let mut params = CertificateParams::default();
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.issue(params, user, groups)
    }

    fn issue(
        &self,
        mut params: CertificateParams,
        name: &str,
        groups: &[&str],
    ) -> Result<Certificate> {
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        let key = KeyPair::generate()?;
        let draft = params.signed_by(&key, &self.issuer)?;
        let der = self.with_subject(draft.der(), subject(name, groups))?;
        let cert_pem = pem::encode(&pem::Pem::new("CERTIFICATE", der));
        let key_pem = key.serialize_pem();
        Ok(Certificate {
            cert_file: self.scratch.write("tls.crt", &cert_pem)?,
            key_file: self.scratch.write("tls.key", &key_pem)?,
            cert_pem,
            key_pem,
        })
    }

    /// Signs `certificate` again under another subject. rcgen holds one organization per name,
    /// and Kubernetes wants one for each group.
    fn with_subject(&self, certificate: &[u8], subject: Vec<u8>) -> Result<Vec<u8>> {
        let [draft, algorithm, _] = &elements(certificate)?[..] else {
            anyhow::bail!("a certificate has three parts");
        };
        let mut fields = elements(draft)?;
        *fields
            .get_mut(SUBJECT_FIELD)
            .context("the certificate has no subject")? = subject;
        let signed = sequence(&fields);
        let signature = self.issuer.key().sign(&signed)?;
        let signature =
            yasna::construct_der(|der| der.write_bitvec_bytes(&signature, signature.len() * 8));
        Ok(sequence(&[signed, algorithm.clone(), signature]))
    }
}

fn subject(name: &str, groups: &[&str]) -> Vec<u8> {
    let attribute = |kind: &[u64], value: &str| {
        yasna::construct_der(|der| {
            der.write_set(|set| {
                set.next().write_sequence(|pair| {
                    pair.next().write_oid(&ObjectIdentifier::from_slice(kind));
                    pair.next().write_utf8_string(value);
                });
            });
        })
    };
    let groups = groups.iter().map(|group| attribute(ORGANIZATION, group));
    sequence(
        &groups
            .chain([attribute(COMMON_NAME, name)])
            .collect::<Vec<_>>(),
    )
}

fn elements(sequence: &[u8]) -> Result<Vec<Vec<u8>>> {
    yasna::parse_der(sequence, |der| {
        der.collect_sequence_of(|element| element.read_der())
    })
    .map_err(|error| anyhow::anyhow!("malformed DER: {error}"))
}

fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|der| {
        der.write_sequence(|sequence| {
            elements
                .iter()
                .for_each(|element| sequence.next().write_der(element))
        });
    })
}
