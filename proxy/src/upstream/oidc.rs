//! Renewing the id-token of the auth-provider `oidc`.
//!
//! kube-client's own renewal knows no CA for the issuer, and forgets a replaced refresh token.

use std::collections::HashMap;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Request, Uri};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::ClientConfig;
use serde::Deserialize;
use serde_json::Value;

use super::dial::dialer;
use super::tls::{ServerTrust, data_or_file};
use super::{Reply, kubeconfig_file};
use crate::body;

pub const ID_TOKEN: &str = "id-token";
pub const REFRESH_TOKEN: &str = "refresh-token";
const TIMEOUT: Duration = Duration::from_secs(30);
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// The `config` of the auth-provider.
pub type Settings = HashMap<String, String>;

fn setting<'a>(settings: &'a Settings, key: &str) -> Option<&'a str> {
    settings
        .get(key)
        .map(String::as_str)
        .filter(|it| !it.is_empty())
}

/// When the id-token expires, if it says so.
pub fn expiry(settings: &Settings) -> Option<Timestamp> {
    let claims = setting(settings, ID_TOKEN)?.split('.').nth(1)?;
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
    Timestamp::from_second(claims["exp"].as_f64()? as i64).ok()
}

async fn send(
    tls: &ClientConfig,
    request: http::request::Builder,
    content: String,
) -> anyhow::Result<Reply> {
    let request = request.body(body::full(content))?;
    ensure!(
        request.uri().scheme_str() == Some("https"),
        "{} is no https:// URL, so the tokens would travel in clear text",
        request.uri()
    );
    let builder = HttpsConnectorBuilder::new()
        .with_tls_config(tls.clone())
        .https_only();
    let connector = builder
        .enable_http1()
        .wrap_connector(dialer(request.uri(), None, tls)?);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let exchange = async {
        let response = client.request(request).await?;
        let reply = Reply::collect(response.map(body::boxed)).await;
        reply.ok().context("the reply broke off")
    };
    tokio::time::timeout(TIMEOUT, exchange)
        .await
        .context("no answer in time")?
}

/// Gives `settings` a new id-token, and a new refresh token if the issuer replaces that.
pub async fn renew(settings: &mut Settings) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Discovery {
        token_endpoint: String,
    }
    #[derive(Default, Deserialize)]
    struct Tokens {
        id_token: Option<String>,
        refresh_token: Option<String>,
        error: Option<String>,
    }
    let required =
        |key| setting(settings, key).with_context(|| format!("it has no {key}; log in again"));
    let (refresh_token, issuer, client) = (
        required(REFRESH_TOKEN)?,
        required("idp-issuer-url")?,
        required("client-id")?,
    );
    let name = "idp-certificate-authority";
    let bundle = data_or_file(
        name,
        setting(settings, &format!("{name}-data")),
        setting(settings, name),
    )?;
    let tls = Arc::new(ServerTrust::of(bundle.as_deref()).context(name)?).config(None)?;

    let url = format!(
        "{}/.well-known/openid-configuration",
        issuer.trim_end_matches('/')
    );
    let reply = send(&tls, Request::get(&url), String::new())
        .await
        .context(url.clone())?;
    ensure!(reply.status.is_success(), "{url} answered {}", reply.status);
    let discovery: Discovery = reply
        .json()
        .ok()
        .with_context(|| format!("{url} names no token_endpoint"))?;
    let endpoint: Uri = discovery.token_endpoint.parse()?;

    let secret = setting(settings, "client-secret").unwrap_or("");
    let [refresh_token, client, secret] =
        [refresh_token, client, secret].map(|it| utf8_percent_encode(it, RESERVED));
    let post =
        || Request::post(&endpoint).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
    let form = format!("grant_type=refresh_token&refresh_token={refresh_token}");
    let login = format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{client}:{secret}"))
    );
    let mut reply = send(&tls, post().header(AUTHORIZATION, login), form.clone()).await?;
    // Issuers differ in where they want the client's login, and kubectl tries both places.
    if reply.status.is_client_error() {
        let form = format!("{form}&client_id={client}&client_secret={secret}");
        reply = send(
            &tls,
            post(),
            form.trim_end_matches("&client_secret=").to_owned(),
        )
        .await?;
    }
    let tokens: Tokens = reply.json().unwrap_or_default();
    let Some(id_token) = tokens.id_token else {
        let error = tokens.error.unwrap_or_default();
        bail!(
            "{endpoint} gave no id_token ({} {error}); log in again",
            reply.status
        );
    };
    settings.insert(ID_TOKEN.to_owned(), id_token);
    if let Some(token) = tokens.refresh_token.filter(|it| !it.is_empty()) {
        settings.insert(REFRESH_TOKEN.to_owned(), token);
    }
    Ok(())
}

/// Writes the tokens into the first of `files` that defines `user`, as kubectl does. Otherwise a
/// replaced refresh token would lock kubectl, and the next start, out.
pub fn store(files: &[PathBuf], user: &str, settings: &Settings) -> anyhow::Result<()> {
    for path in files {
        let _lock = lock(path)?;
        let mut kubeconfig = kubeconfig_file::document(path)?;
        let users = kubeconfig.get_mut("users").and_then(Value::as_array_mut);
        let Some(found) = users.into_iter().flatten().find(|it| it["name"] == user) else {
            continue;
        };
        let stored = found.pointer_mut("/user/auth-provider/config");
        let stored = (stored.and_then(Value::as_object_mut)).context("the user has changed")?;
        for key in [ID_TOKEN, REFRESH_TOKEN] {
            stored.extend(settings.get(key).map(|it| (key.into(), it.as_str().into())));
        }
        // In place, as kubectl does it: the file may be mounted by itself.
        std::fs::write(path, serde_saphyr::to_string(&kubeconfig)?)?;
        break;
    }
    Ok(())
}

/// The lock file that kubectl takes while it edits a kubeconfig. It is removed when dropped.
fn lock(path: &Path) -> anyhow::Result<Option<tempfile::TempPath>> {
    let lock = path.with_added_extension("lock");
    match std::fs::File::create_new(&lock) {
        Ok(_) => Ok(Some(tempfile::TempPath::try_from_path(lock)?)),
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
            bail!("{} exists", lock.display())
        }
        // kubectl cannot write in that folder either.
        Err(_) => Ok(None),
    }
}
