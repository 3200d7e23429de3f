//! Reaching a server: directly, or through the HTTP or SOCKS proxy that kubectl would use.

use std::time::Duration;

use anyhow::{Context, bail};
use http::Uri;
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use crate::body::BoxError;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SOCKS_PORT: u16 = 1080;

/// It is in TLS if the way leads through an `https://` proxy.
pub type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
pub type Dialer = BoxCloneSyncService<Uri, Stream, BoxError>;

pub fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or("").trim_matches(['[', ']']);
    host == "localhost" || (host.parse()).is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

/// Go reads these variables and no others, and sends nothing for loopback through a proxy.
fn from_environment(server: &Uri) -> Option<Intercept> {
    if is_loopback(server) {
        return None;
    }
    let variable = |name: &str| {
        let values = [name.to_owned(), name.to_lowercase()].map(std::env::var);
        values
            .into_iter()
            .flatten()
            .find(|it| !it.is_empty())
            .unwrap_or_default()
    };
    let matcher = Matcher::builder()
        .http(variable("HTTP_PROXY"))
        .https(variable("HTTPS_PROXY"));
    matcher
        .no(exceptions(&variable("NO_PROXY"), server)?)
        .build()
        .intercept(server)
}

/// `NO_PROXY` without the forms that only Go knows. `None` if it excepts every server.
fn exceptions(list: &str, server: &Uri) -> Option<String> {
    let is_plain = server.scheme_str() == Some("http");
    let port = server.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
    let mut hosts = Vec::new();
    for entry in list.split(',').map(str::trim) {
        let host = match entry
            .rsplit_once(':')
            .filter(|(host, _)| !host.contains(':') || host.ends_with(']'))
        {
            _ if entry == "*" => return None,
            Some((host, stated)) if stated.parse() == Ok(port) => host.trim_matches(['[', ']']),
            Some(_) => continue,
            None => entry,
        };
        hosts.push(host.trim_start_matches('*'));
    }
    Some(hosts.join(","))
}

/// `tls` is for an `https://` proxy.
pub fn dialer(server: &Uri, proxy_url: Option<&str>, tls: &ClientConfig) -> anyhow::Result<Dialer> {
    const SCHEMES: &str = "must be a URL that begins with http://, https:// or socks5://";
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    direct.set_nodelay(true);
    direct.set_connect_timeout(Some(CONNECT_TIMEOUT));
    direct.set_keepalive(Some(Duration::from_secs(30)));
    let proxy = match proxy_url.filter(|url| !url.is_empty()) {
        Some(url) => {
            let proxy = Matcher::builder().all(url).build().intercept(server);
            Some(proxy.with_context(|| format!("proxy-url {SCHEMES}"))?)
        }
        None => from_environment(server),
    };
    let Some(proxy) = proxy else {
        return Ok(Dialer::new(
            direct.map_response(Stream::Http).map_err(BoxError::from),
        ));
    };
    let uri = proxy.uri();
    match uri.scheme_str() {
        Some("http" | "https") => {
            let builder = HttpsConnectorBuilder::new().with_tls_config(tls.clone());
            let to_proxy = builder
                .https_or_http()
                .enable_http1()
                .wrap_connector(direct);
            let mut tunnel = Tunnel::new(uri.clone(), to_proxy);
            if let Some(login) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(login.clone());
            }
            Ok(Dialer::new(tunnel.map_err(BoxError::from)))
        }
        Some("socks5" | "socks5h") => {
            let host = uri.host().unwrap_or("");
            let port = uri.port_u16().unwrap_or(SOCKS_PORT);
            let mut tunnel = SocksV5::new(format!("socks5://{host}:{port}").parse()?, direct);
            if let Some((user, password)) = proxy.raw_auth() {
                tunnel = tunnel.with_auth(user.to_owned(), password.to_owned());
            }
            Ok(Dialer::new(
                tunnel.map_response(Stream::Http).map_err(BoxError::from),
            ))
        }
        _ => bail!("the proxy {uri} {SCHEMES}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_may_have_stars_and_ports() {
        let server = Uri::from_static("https://api.example:6443");
        let list = "*.corp.example, a:6443,b:443,[fd00::1]:6443,fd00::/8";
        assert_eq!(
            exceptions(list, &server).unwrap(),
            ".corp.example,a,fd00::1,fd00::/8"
        );
        assert_eq!(exceptions("a,*", &server), None);
    }
}
