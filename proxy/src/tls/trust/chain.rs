//! The restrictions in a chain of certificates that Go heeds and webpki does not.

use webpki::{ExtendedKeyUsageValidator, KeyPurposeIdIter};
use x509_parser::prelude::{ParsedExtension, X509Certificate, X509Version};

use super::Role;

const ANY_POLICY: &str = "2.5.29.32.0";

/// Whether it may be used for servers, and for clients.
pub fn purposes(certificate: &X509Certificate<'_>) -> (bool, bool) {
    match certificate
        .extended_key_usage()
        .map(|it| it.map(|it| it.value))
    {
        Ok(Some(usage)) => (
            usage.any || usage.server_auth,
            usage.any || usage.client_auth,
        ),
        unstated => (unstated.is_ok(), unstated.is_ok()),
    }
}

pub fn may_sign(certificate: &X509Certificate<'_>) -> bool {
    (certificate.is_ca() || certificate.version() == X509Version::V1)
        && certificate
            .key_usage()
            .is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()))
}

/// webpki's own check of purposes does not know `anyExtendedKeyUsage`.
pub struct CheckedWithChain;

impl ExtendedKeyUsageValidator for CheckedWithChain {
    fn validate(&self, _: KeyPurposeIdIter<'_, '_>) -> Result<(), webpki::Error> {
        Ok(())
    }
}

/// What webpki leaves unchecked in a leaf and its intermediates.
pub fn check_chain(chain: &[X509Certificate<'_>], role: Role<'_>) -> Result<(), webpki::Error> {
    if !chain.iter().skip(1).all(may_sign) {
        Err(webpki::Error::EndEntityUsedAsCa)
    } else if !chain.iter().all(|it| role.is_among(purposes(it))) || !has_required_policy(chain) {
        Err(webpki::Error::ExtensionValueInvalid)
    } else {
        Ok(())
    }
}

/// Where a certificate requires a policy, all must name the same one. Go also accepts mapped
/// policies and `anyPolicy`, so this may refuse what Go takes, but never the reverse.
fn has_required_policy(chain: &[X509Certificate<'_>]) -> bool {
    let extensions =
        || (chain.iter().flat_map(|it| it.extensions())).map(|it| it.parsed_extension());
    let is_required = extensions().any(|it| {
        matches!(it, ParsedExtension::PolicyConstraints(it) if it.require_explicit_policy.is_some())
    });
    let policies_of = |certificate: &X509Certificate<'_>| -> Vec<String> {
        let named = (certificate.extensions().iter()).flat_map(|it| match it.parsed_extension() {
            ParsedExtension::CertificatePolicies(policies) => &policies[..],
            _ => &[],
        });
        named.map(|it| it.policy_id.to_id_string()).collect()
    };
    let mut common = chain.first().map(policies_of).unwrap_or_default();
    common.retain(|it| it != ANY_POLICY && chain.iter().all(|one| policies_of(one).contains(it)));
    let is_mapped = extensions().any(|it| matches!(it, ParsedExtension::PolicyMappings(_)));
    !is_required || !(common.is_empty() || is_mapped)
}
