//! What must hold for any request line and `Accept` header. A seeded test and a fuzz target run it.

use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue, Method};

use super::{Accept, Query, RequestInfo, ShardSelector, name_selector};

pub fn request(text: &str) {
    let (path, raw) = text.split_once('?').unwrap_or((text, text));
    let query = Query::new(raw);
    let rewritten = query.with("labelSelector", text);
    assert_eq!(rewritten.text("labelSelector"), text);
    assert_eq!(rewritten.get("watch"), query.get("watch"));
    let _ = query.timeout();
    if let Some(shard) = ShardSelector::parse(text) {
        assert_eq!(ShardSelector::parse(&shard.to_string()), Some(shard));
    }
    let named = kubeveil_cache::selector::parse_fields(&name_selector(text)).unwrap();
    assert_eq!(named[0].allowed().unwrap(), [text]);

    // What is cached must be what its path says, in the one spelling that the proxy would write.
    if let Some(info) = RequestInfo::parse(&Method::GET, path, &query)
        && info.is_canonical
        && !info.is_legacy_watch
        && info.subresource.is_empty()
    {
        let written = info.resource.path(&info.namespace, &info.name);
        let decoded = percent_encoding::percent_decode_str(&written).decode_utf8_lossy();
        assert_eq!(decoded, path);
    }

    if let Ok(value) = HeaderValue::from_str(text) {
        let accept = |value| Accept::of(&HeaderMap::from_iter([(ACCEPT, value)]));
        for offer in accept(value).understood() {
            let again = accept(offer.header().parse().unwrap())
                .certain()
                .next()
                .unwrap();
            assert_eq!((again.format, again.view), (offer.format, offer.view));
        }
    }
}
