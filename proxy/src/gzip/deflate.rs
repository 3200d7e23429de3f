//! One gzip member, put together from deflate blocks that were each compressed by themselves.
//!
//! Blocks can be joined if each ends on a byte boundary. So no reply holds a compressor, which takes
//! some hundred kilobytes, and a client can read all that has arrived.

use std::cell::RefCell;

use async_stream::try_stream;
use flate2::{Compress, Compression, Crc, FlushCompress};
use http_body_util::BodyExt;

use crate::body::{self, Body, BoxError, CHUNK};

const LEVEL: Compression = Compression::new(2);
/// With no name and no time, as the apiserver writes it.
pub const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

thread_local! {
    static DEFLATER: RefCell<Deflater> = RefCell::new(Deflater(Compress::new(LEVEL, false)));
    /// Watchers are sent the same event one after the other, so it is compressed once for all.
    static LAST: RefCell<Deflated> = RefCell::default();
}

pub struct Deflater(Compress);

#[derive(Default)]
struct Deflated {
    plain: Vec<u8>,
    blocks: Vec<u8>,
    crc: Crc,
}

impl Deflater {
    /// Lends this thread's, which refers back to nothing that it has compressed before.
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        DEFLATER.with_borrow_mut(|deflater| {
            deflater.0.reset();
            work(deflater)
        })
    }

    /// Says that the client gets these bytes next, in blocks of another's making.
    pub fn skip(&mut self, plain: &[u8]) -> Result<(), BoxError> {
        if !plain.is_empty() {
            self.0.set_dictionary(plain)?;
        }
        Ok(())
    }

    /// Appends blocks, of which the last is empty and stored, and returns the checksum of `plain`.
    pub fn write(&mut self, out: &mut Vec<u8>, plain: &[u8]) -> Result<Crc, BoxError> {
        // Room for the worst case, so that one call takes all and finishes the flush.
        out.reserve(plain.len() + plain.len() / 4 + 64);
        self.0.compress_vec(plain, out, FlushCompress::Sync)?;
        if out.len() == out.capacity() || !out.ends_with(&[0, 0, 0xff, 0xff]) {
            return Err("compressed blocks did not fit their buffer".into());
        }
        let mut crc = Crc::new();
        crc.update(plain);
        Ok(crc)
    }
}

/// Appends `plain` uncompressed.
pub fn write_stored(out: &mut Vec<u8>, crc: &mut Crc, plain: &[u8]) {
    crc.update(plain);
    for block in plain.chunks(u16::MAX.into()) {
        let length = block.len() as u16;
        out.push(0);
        out.extend([length, !length].map(u16::to_le_bytes).as_flattened());
        out.extend_from_slice(block);
    }
}

/// Appends an empty final block, and the checksum and length of all that came before.
pub fn write_end(out: &mut Vec<u8>, crc: &Crc) {
    out.extend([1, 0, 0, 0xff, 0xff]);
    out.extend(
        [crc.sum(), crc.amount()]
            .map(u32::to_le_bytes)
            .as_flattened(),
    );
}

fn write_compressed(out: &mut Vec<u8>, crc: &mut Crc, plain: &[u8]) -> Result<(), BoxError> {
    LAST.with_borrow_mut(|last| {
        if last.plain != plain {
            last.plain.clear();
            last.blocks.clear();
            last.crc = Deflater::with(|it| it.write(&mut last.blocks, plain))?;
            last.plain.extend_from_slice(plain);
        }
        out.extend_from_slice(&last.blocks);
        crc.combine(&last.crc);
        Ok(())
    })
}

/// Compresses each chunk of `body` as it comes.
pub fn stream(body: Body) -> Body {
    body::stream::<BoxError>(try_stream! {
        let (mut out, mut crc) = (HEADER.to_vec(), Crc::new());
        for await chunk in body.into_data_stream() {
            let chunk = chunk?;
            for part in chunk.chunks(2 * CHUNK) {
                write_compressed(&mut out, &mut crc, part)?;
                if part.len() >= CHUNK {
                    tokio::task::yield_now().await;
                }
            }
            // A client who has stopped reading must not keep it alive.
            drop(chunk);
            yield std::mem::take(&mut out).into();
        }
        write_end(&mut out, &crc);
        yield out.into();
    })
}
