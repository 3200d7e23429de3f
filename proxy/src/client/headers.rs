//! Giving a request exactly one identity, and no header that concerns another connection.

use http::header::{
    AUTHORIZATION, CONNECTION, EXPECT, HOST, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::transport::Transport;
use super::{ClientError, Credentials, Result, is_impersonation, kubeconfig};
use crate::base::body::BoxError;

/// Whatever identity `headers` claim is replaced by `credentials`.
pub async fn identify(
    transport: &Transport,
    credentials: &Credentials,
    mut headers: HeaderMap,
) -> Result<HeaderMap> {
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
        let own = transport.own_headers().await;
        let unusable = |error: BoxError| {
            let cause = kubeconfig::without_secrets(anyhow::Error::from_boxed(error));
            tracing::warn!("the upstream credentials are unusable: {cause:#}");
            ClientError::Unreachable("its own credentials are unusable".into())
        };
        let mut own = own.map_err(unusable)?.into_body();
        if !credentials.headers.is_empty() {
            remove_headers(&mut own, is_impersonation);
        }
        headers.extend(own);
    }
    for (name, value) in &credentials.headers {
        headers.append(name, value.clone());
    }
    Ok(headers)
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
