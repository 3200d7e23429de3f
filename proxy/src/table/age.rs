//! Elapsed time, as the apiserver prints it in a cell.

use std::io::Write;

const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 365 * DAY;
const UNITS: [(i64, char); 5] = [
    (YEAR, 'y'),
    (DAY, 'd'),
    (HOUR, 'h'),
    (MINUTE, 'm'),
    (1, 's'),
];

/// Below each bound, the largest and the smallest unit that are shown.
const STEPS: [(i64, i64, i64); 9] = [
    (2 * MINUTE, 1, 1),
    (10 * MINUTE, MINUTE, 1),
    (3 * HOUR, MINUTE, MINUTE),
    (8 * HOUR, HOUR, MINUTE),
    (2 * DAY, HOUR, HOUR),
    (8 * DAY, DAY, HOUR),
    (2 * YEAR, DAY, DAY),
    (8 * YEAR, YEAR, DAY),
    (i64::MAX, YEAR, YEAR),
];

/// Whole seconds, cut to what a cell shows of them. So equal ages have equal texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Age(pub i64);

fn units(seconds: i64) -> (i64, i64) {
    let step = STEPS.into_iter().find(|step| seconds < step.0);
    step.map_or((YEAR, YEAR), |step| (step.1, step.2))
}

impl Age {
    /// A time in the future prints as `<invalid>`.
    const INVALID: Self = Self(-1);
    const INVALID_TEXT: &[u8] = br"\u003cinvalid\u003e";

    /// No valid age is longer than `7y364d`.
    pub fn max_length(self) -> usize {
        if self == Self::INVALID {
            Self::INVALID_TEXT.len()
        } else {
            6
        }
    }

    pub fn of_micros(elapsed: i64) -> Self {
        // Go's durations end at 292 years.
        match (elapsed / 1_000_000).min(292 * YEAR) {
            ..-1 => Self::INVALID,
            -1 => Self(0),
            seconds => Self(seconds - seconds % units(seconds).1),
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let parts = text.split_inclusive(char::is_alphabetic).map(|part| {
            let (length, digits) = UNITS
                .iter()
                .find_map(|it| Some((it.0, part.strip_suffix(it.1)?)))?;
            Some(i64::from(digits.parse::<u16>().ok()?) * length)
        });
        match text {
            "" => None,
            "<invalid>" => Some(Self::INVALID),
            _ => parts.take(3).sum::<Option<i64>>().map(Self),
        }
    }

    /// Writes it as the content of a JSON string, escaped as Go escapes it.
    pub fn write(self, out: &mut Vec<u8>) {
        if self == Self::INVALID {
            return out.extend_from_slice(Self::INVALID_TEXT);
        }
        let (largest, smallest) = units(self.0);
        let letter = |unit| UNITS.iter().find(|it| it.0 == unit).map_or('s', |it| it.1);
        // Writing to a Vec cannot fail.
        let _ = write!(out, "{}{}", self.0 / largest, letter(largest));
        if self.0 % largest != 0 {
            let _ = write!(out, "{}{}", self.0 % largest / smallest, letter(smallest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_begins_and_ends_where_the_apiservers_does() {
        let steps = [
            (-1, "0s", "0s"),
            (2 * MINUTE, "119s", "2m"),
            (10 * MINUTE, "9m59s", "10m"),
            (3 * HOUR, "179m", "3h"),
            (8 * HOUR, "7h59m", "8h"),
            (2 * DAY, "47h", "2d"),
            (8 * DAY, "7d23h", "8d"),
            (2 * YEAR, "729d", "2y"),
            (8 * YEAR, "7y364d", "8y"),
            (1000 * YEAR, "292y", "292y"),
        ];
        for (bound, below, at) in steps {
            for (micros, text) in [(bound * 1_000_000 - 1, below), (bound * 1_000_000, at)] {
                let (age, mut written) = (Age::of_micros(micros), Vec::new());
                age.write(&mut written);
                assert_eq!(String::from_utf8(written).unwrap(), text);
                assert_eq!(Age::parse(text), Some(age));
                assert!(text.len() <= age.max_length());
            }
        }
        assert_eq!(Age::parse("<invalid>"), Some(Age::of_micros(-2_000_000)));
        assert_eq!(["<none>", "", "5", "Running"].map(Age::parse), [None; 4]);
    }
}
