//! The apiserver's checks on `Impersonate-*`, for callers who reach it under the proxy's identity.

use http::{HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

use super::AuthError::BadImpersonation;
use super::{Attributes, Caller, Result, Reviews};
use crate::base::request::has_valid_escapes;

const AUTHENTICATION: &str = "authentication.k8s.io";

pub(super) async fn authorize(
    reviews: &Reviews,
    caller: &Caller,
    asked: &[(HeaderName, HeaderValue)],
) -> Result<()> {
    // Without a user, the request would run as the proxy itself.
    let mut users = asked.iter().filter(|(name, _)| name == "impersonate-user");
    if users
        .next()
        .is_none_or(|(_, user)| user.as_bytes().trim_ascii().is_empty())
    {
        return Err(BadImpersonation("impersonate without Impersonate-User"));
    }
    for (header, value) in asked {
        let name = std::str::from_utf8(value.as_bytes()).ok();
        let name = (name.filter(|name| name.trim() == *name)).ok_or(BadImpersonation(
            "impersonate a name that is not plain text",
        ))?;
        let extra = header.as_str().strip_prefix("impersonate-extra-");
        // The apiserver would keep a key with a bad escape as it is, and so see another key.
        let extra = Some(extra.unwrap_or("")).filter(|key| has_valid_escapes(key));
        let extra = (extra.and_then(|key| percent_decode_str(key).decode_utf8().ok()))
            .ok_or(BadImpersonation("read this Impersonate-Extra key"))?;
        let mut attributes = Attributes {
            verb: "impersonate",
            name,
            ..Attributes::default()
        };
        let account = name.strip_prefix("system:serviceaccount:");
        let account = account.and_then(|rest| rest.split_once(':'));
        match (header.as_str(), account.filter(is_service_account)) {
            ("impersonate-user", Some((namespace, name))) => {
                (attributes.resource, attributes.namespace, attributes.name) =
                    ("serviceaccounts", namespace, name);
            }
            ("impersonate-user", None) => attributes.resource = "users",
            ("impersonate-group", _) => attributes.resource = "groups",
            ("impersonate-uid", _) => {
                (attributes.group, attributes.resource) = (AUTHENTICATION, "uids")
            }
            _ if !extra.is_empty() => {
                (attributes.group, attributes.resource) = (AUTHENTICATION, "userextras");
                attributes.subresource = &extra;
            }
            _ => return Err(BadImpersonation("pass on this Impersonate-* header")),
        }
        reviews.require(caller, &attributes).await?;
    }
    Ok(())
}

/// With any other spelling the apiserver sees an ordinary user, and so must the check.
fn is_service_account(&(namespace, name): &(&str, &str)) -> bool {
    let is_subdomain = |text: &str| kubeveil_cache::selector::is_label_key(&format!("{text}/x"));
    is_subdomain(name)
        && is_subdomain(namespace)
        && namespace.len() <= 63
        && !namespace.contains('.')
}
