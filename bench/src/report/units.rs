//! Numbers as text.

pub const MIB: f64 = 1024.0 * 1024.0;

/// Three significant digits, or all that stand before the point.
pub fn figure(value: f64) -> String {
    let decimals = if value == 0.0 {
        0.0
    } else {
        (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0)
    };
    format!("{value:.*}", decimals as usize)
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{} µs", figure(seconds * 1e6)),
        ..1.0 => format!("{} ms", figure(seconds * 1e3)),
        _ => format!("{} s", figure(seconds)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_three_digits_in_a_fitting_unit() {
        assert_eq!(
            [0.0, 31.26e-6, 0.8126, 18.0].map(time),
            ["0 µs", "31.3 µs", "813 ms", "18.0 s"]
        );
    }
}
