//! The `route` section.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Name;
use super::values::checked_string;

checked_string!(
    /// An https URL without a path, such as `https://kubeveil.kubeveil.svc`.
    pub Server((String, u16)),
    |text| {
        let wrong = |why: &str| format!("the server {text:?} {why}");
        let url: http::Uri = text.parse().map_err(|_| wrong("is no URL"))?;
        let (Some("https"), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err(wrong("does not begin with https://"));
        };
        let port = match authority.as_str().strip_prefix(authority.host()) {
            Some("") => Some(443),
            Some(_) => authority.port_u16().filter(|it| *it > 0),
            None => None,
        };
        match port.filter(|_| url.path() == "/" && url.query().is_none() && !authority.host().is_empty()) {
            Some(port) => Ok((authority.host().trim_matches(['[', ']']).to_owned(), port)),
            None => Err(wrong("must be a host and at most a port, since pods are given no more")),
        }
    }
);

/// Where the webhook `/route` sends pods.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Route {
    /// What routed pods call. The port is 443 unless it is given.
    pub server: Server,
    /// The CAs that sign the serving certificate, in PEM.
    pub ca_file: PathBuf,
    /// The Service that they reach by that name, if it is another in the same namespace.
    pub service: Option<Name>,
    /// With `false`, routed pods do not reach the apiserver while no replica is ready.
    pub(super) fallback: Option<bool>,
}

impl Route {
    /// The namespace and the name of the Service, if `server` has the form `NAME.NAMESPACE.svc`.
    pub fn service(&self) -> Option<(&str, &str)> {
        match Vec::from_iter(self.server.0.0.split('.'))[..] {
            [name, namespace, "svc", ..] => {
                Some((namespace, self.service.as_ref().map_or(name, |it| it)))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_a_host_and_a_port() {
        for (text, expected) in [
            (
                "https://kubeveil.kubeveil.svc",
                Some(("kubeveil.kubeveil.svc", 443)),
            ),
            ("https://10.0.0.1:8443/", Some(("10.0.0.1", 8443))),
            ("https://[fd00::1]:8443", Some(("fd00::1", 8443))),
            ("kubeveil.kubeveil.svc", None),
            ("http://kubeveil", None),
            ("https://kubeveil/prefix", None),
            ("https://kubeveil:99999", None),
            ("https://user@kubeveil", None),
        ] {
            let parsed = Server::try_from(text.to_owned()).ok();
            assert_eq!(
                parsed.as_ref().map(|it| (&*it.0.0, it.0.1)),
                expected,
                "{text}"
            );
        }
    }
}
