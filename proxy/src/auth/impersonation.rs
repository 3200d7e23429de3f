//! The rights that the apiserver requires for `Impersonate-*` headers.

use std::borrow::Cow;

use http::{HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

use super::AuthError::BadImpersonation;
use super::{Attributes, Result};
use crate::request::has_valid_escapes;
use crate::upstream::is_impersonation;

const AUTHENTICATION: &str = "authentication.k8s.io";

pub(super) struct Right<'a> {
    attributes: Attributes<'a>,
    /// The key of an extra, which counts as the subresource.
    extra: Cow<'a, str>,
}

impl Right<'_> {
    pub fn attributes(&self) -> Attributes<'_> {
        Attributes {
            subresource: &self.extra,
            ..self.attributes
        }
    }
}

/// One for each `Impersonate-*` header among `headers`.
pub(super) fn needed_rights(headers: &[(HeaderName, HeaderValue)]) -> Result<Vec<Right<'_>>> {
    let mut rights = Vec::new();
    // Without a user, the request would run as the proxy itself.
    let mut users = headers
        .iter()
        .filter(|(name, _)| name == "impersonate-user");
    if users
        .next()
        .is_none_or(|(_, user)| user.as_bytes().trim_ascii().is_empty())
    {
        return Err(BadImpersonation("impersonate without Impersonate-User"));
    }
    for (header, value) in headers.iter().filter(|(name, _)| is_impersonation(name)) {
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
            }
            _ => return Err(BadImpersonation("pass on this Impersonate-* header")),
        }
        rights.push(Right { attributes, extra });
    }
    Ok(rights)
}

/// With any other spelling the apiserver sees an ordinary user, and so must the check.
fn is_service_account(&(namespace, name): &(&str, &str)) -> bool {
    let is_subdomain = |text: &str| kubeveil_cache::selector::is_label_key(&format!("{text}/x"));
    is_subdomain(name)
        && is_subdomain(namespace)
        && namespace.len() <= 63
        && !namespace.contains('.')
}
