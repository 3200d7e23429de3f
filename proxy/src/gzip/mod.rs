//! Which replies are gzipped.

pub mod deflate;
mod segments;

use std::net::IpAddr;

use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, VARY};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response};
use hyper::body::Body as _;

pub use segments::{Piece, Segment, Segments};

use crate::body::Body;
use crate::request::{Query, RequestInfo, Verb};

/// The apiserver compresses what is larger than this.
pub const MAX_PLAIN: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct GzipArgs {
    /// Gzip large replies and WatchLists for clients on loopback too, such as those behind a tunnel
    #[arg(long)]
    gzip_on_loopback: bool,
}

impl GzipArgs {
    /// Whether large replies to this request are gzipped. Without a network in between, that would
    /// only cost its client time.
    pub fn apply_to(self, peer: IpAddr, asked: &HeaderMap) -> bool {
        let offers_gzip = |header: &HeaderValue| {
            (header.to_str()).is_ok_and(|it| it.split(',').any(|coding| coding.trim() == "gzip"))
        };
        (self.gzip_on_loopback || !peer.is_loopback())
            && asked.get(ACCEPT_ENCODING).is_some_and(offers_gzip)
    }

    /// Takes `Accept-Encoding` off a WatchList, and returns whether its reply is to be gzipped. The
    /// apiserver would end a gzip member at each event, and some clients stop after the first.
    pub fn take_accept_encoding(
        self,
        peer: IpAddr,
        (head, info): (&mut Parts, &RequestInfo),
        query: &Query,
    ) -> bool {
        let is_set = |name| query.flag(name) == Some(true);
        let is_watch_list = info.verb == Verb::Watch
            && is_set("sendInitialEvents")
            && is_set("allowWatchBookmarks");
        let gzips = is_watch_list && self.apply_to(peer, &head.headers);
        if is_watch_list {
            head.headers.remove(ACCEPT_ENCODING);
        }
        gzips
    }
}

pub fn is_large(size: usize) -> bool {
    size as u64 > MAX_PLAIN
}

/// For a response whose body is gzipped already.
pub fn mark_gzipped(mut response: Response<Body>) -> Response<Body> {
    let headers = response.headers_mut();
    headers.remove(CONTENT_LENGTH);
    headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    headers.append(VARY, HeaderValue::from_static("Accept-Encoding"));
    response
}

/// Compresses a watch for its whole life, and leaves a refusal or an upgrade as it is.
pub fn compress_watch(response: Response<Body>) -> Response<Body> {
    match response.status() == 200 && !response.headers().contains_key(CONTENT_ENCODING) {
        true => mark_gzipped(response.map(deflate::stream)),
        false => response,
    }
}

/// Compresses a response as it is sent, unless it is small.
pub fn compress(response: Response<Body>) -> Response<Body> {
    match response.body().size_hint().exact() {
        Some(..=MAX_PLAIN) => response,
        _ => mark_gzipped(response.map(deflate::stream)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use bytes::Bytes;
    use flate2::read::GzDecoder;
    use http_body_util::BodyExt;

    use super::*;
    use crate::body;

    const REMOTE: &str = "192.0.2.1";

    fn reply(peer: &str, offer: &str, body: Body) -> Response<Body> {
        let asked = HeaderMap::from_iter([(ACCEPT_ENCODING, offer.parse().unwrap())]);
        match GzipArgs::default().apply_to(peer.parse().unwrap(), &asked) {
            true => compress(Response::new(body)),
            false => Response::new(body),
        }
    }

    #[test]
    fn only_a_large_reply_to_a_remote_peer_that_offers_gzip_is_compressed() {
        let large = MAX_PLAIN as usize + 1;
        for (peer, offer, size, expected) in [
            (REMOTE, "gzip", large, true),
            ("2001:db8::1", "br, gzip", large, true),
            (REMOTE, "gzip", large - 1, false),
            (REMOTE, "gzip;q=0", large, false),
            (REMOTE, "identity", large, false),
            ("127.0.0.1", "gzip", large, false),
            ("::1", "gzip", large, false),
        ] {
            let reply = reply(peer, offer, body::full(vec![b'x'; size]));
            let says_gzip = reply.headers().contains_key(CONTENT_ENCODING);
            assert_eq!(says_gzip, expected, "{peer} {offer} {size}");
            assert_eq!(reply.body().size_hint().exact().is_none(), expected);
        }
    }

    #[tokio::test]
    async fn chunks_of_any_size_make_one_gzip_member() {
        let mut random = fastrand::Rng::with_seed(1);
        let chunks = [1, 0, body::CHUNK, 3 * body::CHUNK + 1, 17]
            .map(|size| Bytes::from_iter((0..size).map(|_| random.u8(b'a'..b'e'))));
        let stream = futures::stream::iter(chunks.clone().map(Ok::<_, body::BoxError>));
        let sent = reply(REMOTE, "gzip", body::stream(stream)).into_body();
        let sent = sent.collect().await.unwrap().to_bytes();

        let mut received = Vec::new();
        GzDecoder::new(&*sent).read_to_end(&mut received).unwrap();
        assert!(received == chunks.concat());
        assert!(sent.len() < received.len());
    }

    #[tokio::test]
    async fn a_body_that_fails_is_not_closed_as_if_it_were_whole() {
        let chunks = futures::stream::iter([Ok(Bytes::from("begun")), Err("broken")]);
        let sent = reply(REMOTE, "gzip", body::stream(chunks)).into_body();
        assert!(sent.collect().await.is_err());
    }
}
