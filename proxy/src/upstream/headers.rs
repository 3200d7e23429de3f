//! Giving a request exactly one identity, and no header that concerns another connection.

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{
    AUTHORIZATION, CONNECTION, EXPECT, HOST, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use kube_client::config::AuthInfo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;

use super::transport::Transport;
use super::{Credentials, is_impersonation};

/// The headers that state the identity of a kubeconfig's `user`.
pub fn of_user(user: &AuthInfo) -> anyhow::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    let mut append = |field: &str, name: &str, value: &str| {
        let mut value = HeaderValue::from_bytes(value.as_bytes())
            .with_context(|| format!("its {field} has a line break or a control character"))?;
        value.set_sensitive(name == AUTHORIZATION);
        headers.try_append(HeaderName::try_from(name)?, value)?;
        anyhow::Ok(())
    };
    if let (Some(name), Some(password)) = (&user.username, &user.password) {
        let login = BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret()));
        append("password", "authorization", &format!("Basic {login}"))?;
    } else if let Some(token) = &user.token {
        let token = token.expose_secret().trim();
        append("token", "authorization", &format!("Bearer {token}"))?;
    }
    for (field, name, values) in [
        ("as", "impersonate-user", user.impersonate.as_slice()),
        ("as-uid", "impersonate-uid", user.impersonate_uid.as_slice()),
        (
            "as-groups",
            "impersonate-group",
            user.impersonate_groups.as_deref().unwrap_or_default(),
        ),
    ] {
        values.iter().try_for_each(|it| append(field, name, it))?;
    }
    for (key, values) in user.impersonate_user_extra.iter().flatten() {
        let key = utf8_percent_encode(key, NON_ALPHANUMERIC);
        let name = format!("impersonate-extra-{key}");
        (values.iter()).try_for_each(|it| append("as-user-extra", &name, it))?;
    }
    Ok(headers)
}

/// Whatever identity `headers` claim is replaced by `credentials`.
pub fn identify(
    transport: &Transport,
    credentials: &Credentials,
    mut headers: HeaderMap,
) -> HeaderMap {
    let upgrade: Vec<_> = headers.get_all(UPGRADE).iter().cloned().collect();
    remove_hop_headers(&mut headers);
    for protocol in upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.append(UPGRADE, protocol);
    }
    // With a front proxy's certificate, the apiserver would believe X-Remote-*.
    remove_headers(&mut headers, |name| {
        [AUTHORIZATION, HOST, EXPECT].contains(name)
            || is_impersonation(name)
            || name.as_str().starts_with("x-remote-")
    });
    if credentials.is_own {
        let mut own = transport.own_headers.clone();
        if !credentials.headers.is_empty() {
            remove_headers(&mut own, is_impersonation);
        }
        headers.extend(own);
    }
    for (name, value) in &credentials.headers {
        headers.append(name, value.clone());
    }
    headers
}

fn remove_headers(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<_> = headers
        .keys()
        .filter(|name| unwanted(name))
        .cloned()
        .collect();
    for name in names {
        headers.remove(name);
    }
}

/// Removes the headers that concern one connection only.
pub fn remove_hop_headers(headers: &mut HeaderMap) {
    remove_headers(headers, |name| {
        [
            CONNECTION,
            UPGRADE,
            TE,
            TRANSFER_ENCODING,
            PROXY_AUTHORIZATION,
        ]
        .contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    });
}
