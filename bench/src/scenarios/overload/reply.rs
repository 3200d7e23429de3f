//! Reads replies as a client that expects to be refused or cut off, and tells how each ended.

use std::time::Duration;

use anyhow::Result;
use http::{Response, StatusCode, header};
use hyper::body::Incoming;
use kubeveil_cache::wire::Encoding;
use serde_json::Value;
use tokio::time::timeout;

use super::tally::{Ending, Tally};
use crate::client::{Connection, next_chunk};

/// Enough of the end of a body to hold a Status.
const TAIL: usize = 4096;
/// A watch that is silent for this long, while nothing is written, has caught up.
const QUIET: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Expected {
    List {
        least_bytes: usize,
    },
    /// In JSON.
    Watch,
}

/// The ending that a reply's head decides, unless it is a 200.
pub fn refusal<B>(reply: &Response<B>) -> Option<Ending> {
    let has_retry_after = reply.headers().contains_key(header::RETRY_AFTER);
    Some(match reply.status() {
        StatusCode::OK => return None,
        StatusCode::GONE => Ending::Gone,
        StatusCode::TOO_MANY_REQUESTS if has_retry_after => Ending::TooManyRequests,
        StatusCode::TOO_MANY_REQUESTS => Ending::Unexpected("a 429 without Retry-After".to_owned()),
        other => Ending::Unexpected(format!("status {other}")),
    })
}

/// How a watch ended, from its last bytes.
fn watch_ending(tail: &[u8]) -> Ending {
    let last = tail.trim_ascii_end().rsplit(|&byte| byte == b'\n').next();
    let event: Value = serde_json::from_slice(last.unwrap_or_default()).unwrap_or_default();
    if event["type"] != "ERROR" {
        return Ending::Cut;
    }
    match event["object"]["code"].as_u64() {
        Some(410) => Ending::Gone,
        Some(429) => Ending::TooManyRequests,
        _ => Ending::Unexpected(format!("the watch event {event}")),
    }
}

/// A 200 whose body waits for its reader.
pub struct Unread {
    body: Incoming,
    expected: Expected,
    bytes: usize,
    tail: Vec<u8>,
}

impl Unread {
    /// Starts a read and takes the first piece of its reply. `None` if that already ended it.
    pub async fn open(
        connection: &mut Connection,
        path: &str,
        encoding: Encoding,
        expected: Expected,
        tally: &Tally,
    ) -> Option<Self> {
        tally.begin();
        let open = async {
            let reply = connection.get(path, encoding).await?;
            tally.saw_head(reply.headers());
            refusal(&reply).map_or(Ok(()), Err)?;
            let mut unread = Self {
                body: reply.into_body(),
                expected,
                bytes: 0,
                tail: Vec::new(),
            };
            unread.read_piece().await?;
            Ok(unread)
        };
        open.await.map_err(|ending| tally.end(ending)).ok()
    }

    /// Fails with the ending, once there is one.
    async fn read_piece(&mut self) -> Result<(), Ending> {
        let Some(piece) = next_chunk(&mut self.body).await? else {
            return Err(match self.expected {
                Expected::Watch => watch_ending(&self.tail),
                Expected::List { least_bytes } if self.bytes >= least_bytes => Ending::Answered,
                Expected::List { .. } => {
                    Ending::Unexpected(format!("a list of only {} bytes", self.bytes))
                }
            });
        };
        self.bytes += piece.len();
        self.tail
            .extend_from_slice(&piece[piece.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        Ok(())
    }

    /// Reads on until the reply ends, or a watch has caught up.
    pub async fn finish(mut self, tally: &Tally) {
        loop {
            let read = match self.expected {
                Expected::List { .. } => self.read_piece().await,
                Expected::Watch => timeout(QUIET, self.read_piece())
                    .await
                    .unwrap_or(Err(Ending::Answered)),
            };
            if let Err(ending) = read {
                return tally.end(ending);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_ends_as_its_last_event_says() {
        let ending = |code: u16| {
            let event = format!(r#"{{"type":"ERROR","object":{{"code":{code}}}}}"#);
            watch_ending(format!("rest of an event\"}}}}\n{event}\n").as_bytes())
        };
        assert_eq!(
            [410, 429].map(ending),
            [Ending::Gone, Ending::TooManyRequests]
        );
        assert!(matches!(ending(500), Ending::Unexpected(_)));
        assert_eq!(watch_ending(b"rest of an event\"}}\n"), Ending::Cut);
    }

    #[test]
    fn a_429_is_expected_only_with_retry_after() {
        let head = || Response::builder().status(429);
        let told = head().header(header::RETRY_AFTER, 1).body(()).unwrap();
        assert_eq!(refusal(&told), Some(Ending::TooManyRequests));
        assert!(matches!(
            refusal(&head().body(()).unwrap()),
            Some(Ending::Unexpected(_))
        ));
    }
}
