//! Reading a request as the apiserver would: its path, its query and what it accepts.

mod accept;
mod info;
mod query;
mod shard;

pub use accept::{Accept, Format, Offer, View};
pub use info::{RequestInfo, Resource, Verb};
pub use query::{Query, has_valid_escapes, name_selector};
pub use shard::{ShardSelector, fnv1a};

#[cfg(test)]
mod checks;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const STARTS: &[&str] = &[
        "",
        "/api/v1/",
        "/apis/g/v1/namespaces/",
        "application/json;",
    ];
    const WORDS: &[&str] = &[
        "/",
        "/",
        "pods",
        "namespaces",
        "watch",
        "status",
        ".",
        "..",
        "%2F",
        "%",
        "%zz",
        "?",
        "&",
        "=",
        ";",
        ",",
        "+",
        "\\",
        "é",
        "labelSelector",
        "q=0.5",
        "as=Table;g=meta.k8s.io;v=v1",
        "*/*",
    ];

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_request_is_read_consistently(
            start in prop::sample::select(STARTS),
            words in prop::collection::vec(prop::sample::select(WORDS), 0..7),
        ) {
            super::checks::request(&(start.to_owned() + &words.concat()));
        }
    }
}
