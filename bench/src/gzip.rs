//! Inflates replies, whole or as they arrive.

use std::io::{Read, Write};

use anyhow::{Context, Result};
use bytes::Bytes;
use flate2::{read::MultiGzDecoder, write};
use http::{HeaderMap, Response, header};

pub fn is_gzipped(headers: &HeaderMap) -> bool {
    headers
        .get(header::CONTENT_ENCODING)
        .is_some_and(|coding| coding == "gzip")
}

/// A reply's body, inflated if it is gzipped. That also verifies its checksum and length.
pub fn inflated(reply: &Response<Bytes>) -> Result<Bytes> {
    if !is_gzipped(reply.headers()) {
        return Ok(reply.body().clone());
    }
    let mut plain = Vec::new();
    MultiGzDecoder::new(&reply.body()[..])
        .read_to_end(&mut plain)
        .context("inflating a reply")?;
    Ok(plain.into())
}

/// Passes on the pieces of a body that is not gzipped.
pub struct Inflater(Option<write::MultiGzDecoder<Vec<u8>>>);

impl Inflater {
    pub fn of(headers: &HeaderMap) -> Self {
        Self(is_gzipped(headers).then(|| write::MultiGzDecoder::new(Vec::new())))
    }

    /// All that the sender had flushed by the end of this piece.
    pub fn inflate(&mut self, piece: Bytes) -> Result<Bytes> {
        let Some(decoder) = &mut self.0 else {
            return Ok(piece);
        };
        decoder.write_all(&piece)?;
        decoder.flush()?;
        Ok(std::mem::take(decoder.get_mut()).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flush_of_one_member_is_inflated_as_it_arrives() {
        let headers = HeaderMap::from_iter([(header::CONTENT_ENCODING, "gzip".parse().unwrap())]);
        for piece_size in [1, 100, usize::MAX] {
            let mut encoder = write::GzEncoder::new(Vec::new(), flate2::Compression::default());
            let mut inflater = Inflater::of(&headers);
            // The long one is more than the decoder's own buffer holds.
            for event in [
                "first".to_owned(),
                "long".repeat(100_000),
                "last".to_owned(),
            ] {
                encoder.write_all(event.as_bytes()).unwrap();
                encoder.flush().unwrap();
                let sent = std::mem::take(encoder.get_mut());
                let pieces = sent.chunks(piece_size).map(Bytes::copy_from_slice);
                let plain: Vec<_> = pieces
                    .flat_map(|it| inflater.inflate(it).unwrap())
                    .collect();
                assert!(plain == event.as_bytes());
            }
        }
    }
}
