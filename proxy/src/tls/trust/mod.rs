//! Verifying a peer's certificate as Go does.
//!
//! webpki refuses two kinds of leaf that Go takes and common recipes make: version 1, and
//! `CA:TRUE`. So it is shown a copy without those traits, and makes all of its other checks on
//! that. The issuer's signature is verified over the bytes that the peer sent.

mod chain;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName,
    SignatureVerificationAlgorithm, TrustAnchor, UnixTime,
};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, VerifiedPath};
use x509_parser::prelude::{ASN1Time, FromDer, Validity, X509Certificate};

use self::chain::{CheckedWithChain, check_chain, may_sign, purposes};
use super::PROVIDER;

const BAD_ENCODING: Error = Error::InvalidCertificate(CertificateError::BadEncoding);
/// The first field of a TBSCertificate of version 3, in DER.
const VERSION_3: &[u8] = &[0xa0, 3, 2, 1, 2];
const EXTENSIONS_TAG: u8 = 0xa3;
/// The OID 2.5.29.19 in DER.
const BASIC_CONSTRAINTS: &[u8] = &[6, 3, 0x55, 0x1d, 0x13];

fn elements(sequence: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    yasna::parse_der(sequence, |der| der.collect_sequence_of(|it| it.read_der()))
        .map_err(|_| BAD_ENCODING)
}

fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|der| {
        der.write_sequence_of(|it| elements.iter().for_each(|der| it.next().write_der(der)));
    })
}

/// Of a certificate, that is the part which its issuer signed.
fn first_element(sequence: &[u8]) -> Result<Vec<u8>, Error> {
    elements(sequence)?.into_iter().next().ok_or(BAD_ENCODING)
}

/// `leaf` as version 3 and without basic constraints. Its signature no longer fits it.
pub fn as_end_entity(leaf: &[u8]) -> Result<CertificateDer<'static>, Error> {
    let mut parts = elements(leaf)?;
    let signed = parts.first_mut().ok_or(BAD_ENCODING)?;
    let mut fields = elements(signed)?;
    if fields.first().and_then(|it| it.first()) != VERSION_3.first() {
        fields.insert(0, VERSION_3.to_vec());
    }
    if let Some(field) = fields.pop_if(|it| it.first() == Some(&EXTENSIONS_TAG)) {
        let tag = yasna::Tag::context(3);
        let list = yasna::parse_der(&field, |der| der.read_tagged(tag, |it| it.read_der()));
        let mut extensions = elements(&list.map_err(|_| BAD_ENCODING)?)?;
        extensions.retain(|it| first_element(it).ok().as_deref() != Some(BASIC_CONSTRAINTS));
        if !extensions.is_empty() {
            let list = sequence(&extensions);
            fields.push(yasna::construct_der(|der| {
                der.write_tagged(tag, |it| it.write_der(&list))
            }));
        }
    }
    *signed = sequence(&fields);
    Ok(sequence(&parts).into())
}

/// Verifies a signature on the copy of a leaf against the original.
#[derive(Debug)]
struct OverOriginal<'a> {
    algorithm: &'a dyn SignatureVerificationAlgorithm,
    copy: &'a [u8],
    original: &'a [u8],
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let message = if message == self.copy {
            self.original
        } else {
            message
        };
        self.algorithm.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}

/// What a certificate is presented as.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    Server(&'a ServerName<'a>),
    Client,
}

impl Role<'_> {
    fn is_among(self, (servers, clients): (bool, bool)) -> bool {
        match self {
            Self::Server(_) => servers,
            Self::Client => clients,
        }
    }
}

#[derive(Debug)]
pub struct CaBundle {
    bundle: Vec<CertificateDer<'static>>,
    /// Those of the bundle that may sign others.
    anchors: Vec<Anchor>,
    pub subjects: Vec<DistinguishedName>,
}

/// webpki keeps none of a root's own restrictions, and Go heeds them.
#[derive(Debug)]
struct Anchor {
    key: TrustAnchor<'static>,
    validity: Validity,
    signs_servers: bool,
    signs_clients: bool,
    max_intermediates: Option<u32>,
}

fn refused(error: webpki::Error) -> Error {
    match error {
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::CertNotValidForName(it) => CertificateError::NotValidForNameContext {
            expected: it.expected,
            presented: it.presented,
        },
        other => CertificateError::Other(OtherError(std::sync::Arc::new(other))),
    }
    .into()
}

impl CaBundle {
    /// What does not parse is left out.
    pub fn new(bundle: Vec<CertificateDer<'static>>) -> Self {
        let (mut anchors, mut subjects) = (Vec::new(), Vec::new());
        for der in &bundle {
            let Ok((_, parsed)) = X509Certificate::from_der(der) else {
                continue;
            };
            subjects.push(parsed.subject().as_raw().to_vec().into());
            if may_sign(&parsed)
                && let Ok(anchor) = webpki::anchor_from_trusted_cert(der)
            {
                let (signs_servers, signs_clients) = purposes(&parsed);
                let constraints = parsed.basic_constraints().ok().flatten();
                anchors.push(Anchor {
                    key: anchor.to_owned(),
                    validity: parsed.validity().clone(),
                    signs_servers,
                    signs_clients,
                    max_intermediates: constraints.and_then(|it| it.value.path_len_constraint),
                });
            }
        }
        Self {
            bundle,
            anchors,
            subjects,
        }
    }

    /// The machine's own CAs.
    pub fn of_system() -> Self {
        Self::new(rustls_native_certs::load_native_certs().certs)
    }

    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        role: Role<'_>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let copy = as_end_entity(leaf)?;
        let parsed = EndEntityCert::try_from(&copy).map_err(refused)?;
        let time = ASN1Time::from_timestamp(now.as_secs().cast_signed());
        let time = time.map_err(|_| Error::FailedToGetCurrentTime)?;
        if self.bundle.contains(leaf) {
            verify_listed(leaf, role, time)?;
        } else {
            let (copy, original) = (&first_element(&copy)?, &first_element(leaf)?);
            let algorithms: Vec<_> = (PROVIDER.signature_verification_algorithms.all.iter())
                .map(|&algorithm| OverOriginal {
                    algorithm,
                    copy,
                    original,
                })
                .collect();
            let algorithms: Vec<_> = algorithms.iter().map(|it| it as _).collect();
            let usable = || {
                self.anchors.iter().filter(|it| {
                    it.validity.is_valid_at(time)
                        && role.is_among((it.signs_servers, it.signs_clients))
                })
            };
            let anchors: Vec<_> = usable().map(|it| it.key.clone()).collect();
            let check_issuers = |path: &VerifiedPath<'_>| {
                let issuers: Vec<_> = path
                    .intermediate_certificates()
                    .map(|it| it.der())
                    .collect();
                let allows = |it: &Anchor| {
                    it.key == *path.anchor()
                        && it
                            .max_intermediates
                            .is_none_or(|most| issuers.len() <= most as usize)
                };
                if !usable().any(allows) {
                    return Err(webpki::Error::PathLenConstraintViolated);
                }
                let chain: Result<Vec<_>, _> = (std::iter::once(leaf).chain(&issuers))
                    .map(|der| X509Certificate::from_der(der).map(|it| it.1))
                    .collect();
                check_chain(&chain.map_err(|_| webpki::Error::BadDer)?, role)
            };
            (parsed.verify_for_usage(
                &algorithms,
                &anchors,
                intermediates,
                now,
                CheckedWithChain,
                None,
                Some(&check_issuers),
            ))
            .map_err(refused)?;
        }
        match role {
            Role::Server(name) => parsed
                .verify_is_valid_for_subject_name(name)
                .map_err(refused),
            Role::Client => Ok(()),
        }
    }
}

/// A certificate that is itself in the bundle needs no issuer.
fn verify_listed(leaf: &[u8], role: Role<'_>, now: ASN1Time) -> Result<(), Error> {
    let (_, leaf) = X509Certificate::from_der(leaf).map_err(|_| BAD_ENCODING)?;
    match (
        leaf.validity().is_valid_at(now),
        role.is_among(purposes(&leaf)),
    ) {
        (false, _) => Err(CertificateError::Expired.into()),
        (_, false) => Err(CertificateError::InvalidPurpose.into()),
        _ => Ok(()),
    }
}

/// The proof that a peer holds the key of `leaf`, in TLS 1.2.
pub fn verify_tls12(
    message: &[u8],
    leaf: &[u8],
    signature: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let algorithms = &PROVIDER.signature_verification_algorithms;
    rustls::crypto::verify_tls12_signature(message, &as_end_entity(leaf)?, signature, algorithms)
}

/// The same in TLS 1.3.
pub fn verify_tls13(
    message: &[u8],
    leaf: &[u8],
    signature: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let algorithms = &PROVIDER.signature_verification_algorithms;
    rustls::crypto::verify_tls13_signature(message, &as_end_entity(leaf)?, signature, algorithms)
}

pub fn signature_schemes() -> Vec<SignatureScheme> {
    PROVIDER
        .signature_verification_algorithms
        .supported_schemes()
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
        IsCa, KeyPair, KeyUsagePurpose,
    };

    use super::*;

    type Change = fn(&mut CertificateParams);

    fn authority(name: &str, change: Change) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut params);
        params
    }

    #[test]
    fn the_restrictions_of_every_issuer_hold() {
        let none: Change = |_| {};
        let no_intermediates: Change = |it| it.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let no_signing: Change = |it| it.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        let only_servers: Change =
            |it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let cases = [
            (none, none),
            (no_intermediates, none),
            (no_signing, none),
            (none, no_signing),
            (only_servers, none),
            (none, only_servers),
        ];
        for (position, (of_root, of_intermediate)) in cases.into_iter().enumerate() {
            let key = || KeyPair::generate().unwrap();
            let root = CertifiedIssuer::self_signed(authority("root", of_root), key()).unwrap();
            let issuer =
                CertifiedIssuer::signed_by(authority("issuer", of_intermediate), key(), &root)
                    .unwrap();
            let leaf = CertificateParams::default()
                .signed_by(&key(), &issuer)
                .unwrap();
            let trust = CaBundle::new(vec![root.der().clone()]);
            let verdict = trust.verify(
                leaf.der(),
                &[issuer.der().clone()],
                Role::Client,
                UnixTime::now(),
            );
            assert_eq!(verdict.is_ok(), position == 0, "{position}: {verdict:?}");
        }
    }
}
