//! The basics of each filter, which must be the same on the cached path and the forwarded one.

mod derived;
mod hiding;
mod lifecycle;
mod sending_less;

use crate::support::*;

/// Makes a test for each path from an `async fn(Source)`.
macro_rules! on_both_paths {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn cached() {
                super::$test(super::Hit).await;
            }

            #[tokio::test]
            async fn forwarded() {
                super::$test(super::Forwarded).await;
            }
        }
    )*};
}
use on_both_paths;

/// A proxy with these rules that serves `resource` from `source`.
async fn proxy_for(source: Source, resource: &str, mut rules: Value) -> Veil<'static> {
    if source == Forwarded {
        rules["cache"]["never"] = json!([resource]);
    }
    cluster().await.proxy(rules).await
}

/// Each encoding with where its answer comes from.
fn encodings(source: Source) -> [(&'static str, Source); 3] {
    [(JSON, source), (PROTOBUF, source), (TABLE, source)]
}
