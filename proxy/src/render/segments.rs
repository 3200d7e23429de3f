//! A gzipped list, put together from segments that its store keeps compressed.
//!
//! A deflate block may refer back only to bytes that do precede it. So each run of objects is
//! compressed with the one object before it as its dictionary, and is good for as long as those stay
//! the same. Where runs end depends on names alone, so a new or deleted object changes no other run.
//!
//! The ages in a Table tick, so they are left out. The compressor sees zero bytes in their place,
//! which JSON cannot refer back to, and each reply fills those gaps with a stored block.

use std::ops::Range;
use std::sync::Arc;

use flate2::Crc;
use kubeveil_cache::wire::{Encoding, Malformed};

use super::{ListReply, Scratch};
use crate::body::{self, Body, BoxError, CHUNK};
use crate::gzip::deflate::{self, Deflater};
use crate::gzip::{MAX_PLAIN, Piece, Segment};
use crate::request::fnv1a;
use crate::resource::Description;

/// The mean length of a run. A longer one compresses better, and is outdated sooner.
const OBJECTS_PER_RUN: u64 = 4;
const MAX_RUN_BYTES: usize = 4 * CHUNK;

pub struct SegmentedList {
    list: ListReply,
    description: Arc<Description>,
    form: u64,
    has_gaps: bool,
    inputs: Vec<u64>,
    plain: Vec<u8>,
    scratch: Scratch,
    crc: Crc,
}

impl ListReply {
    /// Whether the apiserver would compress it, going by its first item.
    pub fn is_large(&self) -> Result<bool, Malformed> {
        let first = self.size(0..self.objects.len().min(1))?;
        Ok((first * self.objects.len()) as u64 > MAX_PLAIN)
    }
}

impl SegmentedList {
    pub fn body(mut list: ListReply, description: Arc<Description>) -> Result<Body, Malformed> {
        let mut writer = Box::new(Self {
            has_gaps: list.encoder.leave_gaps_for_ages(),
            form: description.segments.hash(&list.encoder.form()),
            list,
            description,
            inputs: Vec::new(),
            plain: Vec::new(),
            scratch: Scratch::default(),
            crc: Crc::new(),
        });
        let items_size = writer.items_size()?;
        let (head, tail) = writer.list.ends(items_size);
        let mut chunk = deflate::HEADER.to_vec();
        // The ends of the list are short, and differ each time.
        deflate::write_stored(&mut chunk, &mut writer.crc, &head);
        Ok(body::stream::<BoxError>(async_stream::try_stream! {
            let mut next = writer.fill(&mut chunk, 0).await?;
            while next < writer.list.objects.len() {
                yield std::mem::take(&mut chunk).into();
                next = writer.fill(&mut chunk, next).await?;
            }
            deflate::write_stored(&mut chunk, &mut writer.crc, &tail);
            deflate::write_end(&mut chunk, &writer.crc);
            yield chunk.into();
        }))
    }

    /// For protobuf, the bytes that the items take. JSON needs only their count.
    fn items_size(&mut self) -> Result<usize, Malformed> {
        let (mut size, mut next, count) = (0, 0, self.list.objects.len());
        match self.list.encoder.encoding() {
            Encoding::Json => return Ok(count),
            _ if self.list.encoder.is_verbatim() => return self.list.size(0..count),
            _ => {}
        }
        while next < count {
            let (run, key) = self.run_at(next);
            next = run.end;
            size += match self.description.segments.get(key, &self.inputs) {
                Some(kept) => kept.pieces.iter().map(|it| it.crc.amount() as usize).sum(),
                None => self.list.size(run)?,
            };
        }
        Ok(size)
    }

    /// The run that begins at `start` and its key. It leaves the run's inputs in `self.inputs`.
    fn run_at(&mut self, start: usize) -> (Range<usize>, u64) {
        let ListReply {
            objects,
            encoder,
            namespaces,
            ..
        } = &self.list;
        let (mut key, mut bytes, mut end) = (self.form ^ u64::from(start == 0), 0, start);
        self.inputs.clear();
        self.inputs.push(key);
        if let Some(before) = start.checked_sub(1) {
            encoder.inputs(&objects[before], namespaces, &mut self.inputs);
            key ^= fnv1a(objects[before].key());
        }
        for object in &objects[start..] {
            encoder.inputs(object, namespaces, &mut self.inputs);
            // The multiplication spreads the last letters of a name over the high bits.
            let hash = fnv1a(object.key()).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (key, end) = (key.rotate_left(7) ^ hash, end + 1);
            bytes += object.item_size();
            if hash < u64::MAX / OBJECTS_PER_RUN || bytes > MAX_RUN_BYTES {
                break;
            }
        }
        (start..end, key)
    }

    /// Appends about a chunk of the runs from `next` on, and returns where the rest begins.
    async fn fill(&mut self, chunk: &mut Vec<u8>, mut next: usize) -> Result<usize, BoxError> {
        let mut compressed = 0;
        chunk.reserve(CHUNK + CHUNK / 4);
        while next < self.list.objects.len() && chunk.len() < CHUNK {
            let (run, key) = self.run_at(next);
            next = run.end;
            let segment = match self.description.segments.get(key, &self.inputs) {
                Some(kept) => kept,
                None => {
                    let segment = self.compress(run.clone())?;
                    self.description.segments.insert(key, &segment);
                    compressed += self.plain.len();
                    segment
                }
            };
            self.write_segment(chunk, &segment, run);
            if compressed > 4 * CHUNK {
                compressed = 0;
                tokio::task::yield_now().await;
            }
        }
        Ok(next)
    }

    fn write_segment(&mut self, out: &mut Vec<u8>, segment: &Segment, run: Range<usize>) {
        let (list, mut start) = (&self.list, 0);
        let mut ages = list.objects[run]
            .iter()
            .flat_map(|it| list.encoder.ages(it));
        for piece in &segment.pieces {
            out.extend_from_slice(&segment.deflated[start..piece.end]);
            start = piece.end;
            self.crc.combine(&piece.crc);
            if self.has_gaps
                && let Some(age) = ages.next()
            {
                // The empty stored block gets a length, and the age as its content.
                let (at, length) = (out.len(), age.width() as u16);
                out[at - 4..at - 2].copy_from_slice(&length.to_le_bytes());
                out[at - 2..].copy_from_slice(&(!length).to_le_bytes());
                age.write(out);
                out.resize(at + age.width(), b' ');
                self.crc.update(&out[at..]);
            }
        }
    }

    fn compress(&mut self, run: Range<usize>) -> Result<Arc<Segment>, BoxError> {
        self.plain.clear();
        let before = run.start.saturating_sub(1)..run.start;
        (self.list).write(&mut self.plain, before, &mut self.scratch)?;
        let dictionary_size = self.plain.len();
        (self.list).write(&mut self.plain, run, &mut self.scratch)?;
        let (dictionary, mut rest) = self.plain.split_at(dictionary_size);
        // Its first byte may be a separator, which it lacks where it is the first of a list.
        let mut dictionary = dictionary.get(1..).unwrap_or_default();

        let (mut deflated, mut pieces) = (Vec::new(), Vec::new());
        Deflater::with(|deflater| {
            while !rest.is_empty() {
                deflater.skip(dictionary)?;
                let gap = self.has_gaps.then(|| memchr::memchr(0, rest)).flatten();
                let (plain, after) = rest.split_at(gap.unwrap_or(rest.len()));
                let crc = deflater.write(&mut deflated, plain)?;
                let end = deflated.len();
                pieces.push(Piece { end, crc });
                // As more of the dictionary, the gap counts in distances but is not written.
                (dictionary, rest) =
                    after.split_at(after.iter().take_while(|byte| **byte == 0).count());
            }
            Ok::<_, BoxError>(())
        })?;
        Ok(Arc::new(Segment {
            inputs: self.inputs.as_slice().into(),
            deflated: deflated.as_slice().into(),
            pieces: pieces.into(),
            was_used: true.into(),
        }))
    }
}
