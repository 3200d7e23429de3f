//! Skipping a JSON object or array, which is most of the work of reading an object.
//!
//! It takes 64 bytes a step. In each mask, bit N stands for byte N of the block.

use wide::u8x16;

const BLOCK: usize = 64;

#[derive(Default)]
struct Masks {
    quotes: u64,
    backslashes: u64,
    opens: u64,
    closes: u64,
}

impl Masks {
    fn of(block: &[u8; BLOCK]) -> Self {
        let mut masks = Self::default();
        for (position, lane) in block.as_chunks().0.iter().enumerate() {
            let lane = u8x16::from_array(*lane);
            // Braces and brackets differ in this one bit.
            let folded = lane | u8x16::splat(0x20);
            let find = |within: u8x16, byte| {
                u64::from(within.simd_eq(u8x16::splat(byte)).to_bitmask()) << (16 * position)
            };
            masks.quotes |= find(lane, b'"');
            masks.backslashes |= find(lane, b'\\');
            masks.opens |= find(folded, b'{');
            masks.closes |= find(folded, b'}');
        }
        masks
    }
}

/// What one block leaves for the next.
#[derive(Default)]
struct Carry {
    is_escaped: bool,
    in_string: bool,
}

impl Carry {
    /// The bytes that follow a backslash which is not itself escaped.
    fn escaped(&mut self, backslashes: u64) -> u64 {
        let mut escaped = u64::from(std::mem::take(&mut self.is_escaped));
        let mut rest = backslashes & !escaped;
        while rest != 0 {
            let first = 1 << rest.trailing_zeros();
            escaped |= first << 1;
            self.is_escaped = first == 1 << 63;
            rest &= !(first | escaped);
        }
        escaped
    }

    /// The bytes inside strings: those with an odd number of quotes up to them.
    fn in_strings(&mut self, masks: &Masks) -> u64 {
        let mut odd = masks.quotes & !self.escaped(masks.backslashes);
        for shift in [1, 2, 4, 8, 16, 32] {
            odd ^= odd << shift;
        }
        let inside = if self.in_string { !odd } else { odd };
        self.in_string = inside >> 63 == 1;
        inside
    }
}

/// The length of the object or array that `bytes` begins with. `None` if it does not end.
pub(super) fn composite_length(bytes: &[u8]) -> Option<usize> {
    let (mut carry, mut depth) = (Carry::default(), 0_usize);
    for (number, chunk) in bytes.chunks(BLOCK).enumerate() {
        let masks = chunk.first_chunk().map_or_else(
            || {
                let mut padded = [b' '; BLOCK];
                padded[..chunk.len()].copy_from_slice(chunk);
                Masks::of(&padded)
            },
            Masks::of,
        );
        let mut brackets = (masks.opens | masks.closes) & !carry.in_strings(&masks);
        while brackets != 0 {
            let at = brackets.trailing_zeros() as usize;
            depth = (depth + 2 * ((masks.opens >> at) & 1) as usize).checked_sub(1)?;
            if depth == 0 {
                return Some(number * BLOCK + at + 1);
            }
            brackets &= brackets - 1;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let text = || r#"[\\\\\\"{}\[\]aé\n]{0,70}"#;
        text()
            .prop_map(Value::from)
            .prop_recursive(4, 24, 4, move |inner| {
                prop_oneof![
                    prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                    (text(), inner).prop_map(|(key, value)| json!({key: value, "n": 1})),
                ]
            })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_ends_where_the_value_does_however_escapes_fall_on_blocks(
            value in values(),
            next in values(),
        ) {
            let text = json!([value]).to_string();
            let followed = format!("{text},{next}]}}");
            prop_assert_eq!(composite_length(followed.as_bytes()), Some(text.len()));
            prop_assert_eq!(composite_length(text.as_bytes()), Some(text.len()));
            prop_assert_eq!(composite_length(&text.as_bytes()[..text.len() - 1]), None);
        }
    }
}
