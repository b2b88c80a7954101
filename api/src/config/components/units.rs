//! Durations, quantities and CPU lists, as Kubernetes writes them.

/// Splits off the decimal number that a text starts with.
fn number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (digits, rest) = text.split_at(end);
    Some((digits.parse().ok()?, rest))
}

fn sign(text: &str) -> (f64, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (-1.0, rest),
        None => (1.0, text.strip_prefix('+').unwrap_or(text)),
    }
}

/// The seconds of a Go duration such as `1h30m`. Go has no unit for days, and allows no spaces.
pub(super) fn duration(text: &str) -> Option<f64> {
    /// Go counts nanoseconds in 64 bits.
    const MAX_NANOSECONDS: f64 = 9.223e18;
    let (sign, mut rest) = sign(text);
    if rest == "0" {
        return Some(0.0);
    }
    let mut nanoseconds = 0.0;
    loop {
        let (count, after) = number(rest)?;
        let (unit, after) = after.split_at(after.find(|c: char| c.is_ascii_digit() || c == '.').unwrap_or(after.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        nanoseconds += count * scale;
        if after.is_empty() {
            return (nanoseconds <= MAX_NANOSECONDS).then_some(sign * nanoseconds / 1e9);
        }
        rest = after;
    }
}

/// The amount of a resource quantity such as `500Mi`, `100m` or `1e6`.
pub(super) fn quantity(text: &str) -> Option<f64> {
    let (sign, rest) = sign(text);
    let (count, suffix) = number(rest)?;
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..).find(|(name, _)| *name == suffix);
    let decimal =
        ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(-3..).find(|(name, _)| *name == suffix);
    let scale = match (binary, decimal) {
        (Some((_, power)), _) => 1024_f64.powi(power),
        (_, Some((_, power))) => 1000_f64.powi(power),
        _ => 10_f64.powi(suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    Some(sign * count * scale)
}

/// The number in a text such as `7.5%`.
pub(super) fn percentage(text: &str) -> Option<f64> {
    text.strip_suffix('%')?.parse().ok()
}

/// Whether this is a list of CPUs such as `0-3,8`.
pub(super) fn is_cpu_list(text: &str) -> bool {
    text.split(',').all(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse::<u32>(), last.parse::<u32>()), (Ok(first), Ok(last)) if first <= last)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_reads_them() {
        for (text, seconds) in [("0", 0.0), ("1h30m", 5400.0), ("-1.5s", -1.5), (".5m", 30.0), ("100ms", 0.1)] {
            assert_eq!(duration(text), Some(seconds), "{text}");
        }
        for text in ["", "5", "1d", "1h 30m", "5 s", "s", "1m30", "5min", "3000000h"] {
            assert_eq!(duration(text), None, "{text}");
        }
    }

    #[test]
    fn quantities_are_read_as_kubernetes_reads_them() {
        for (text, amount) in [("1.5Ki", 1536.0), ("500m", 0.5), ("2e3", 2000.0), ("1E", 1e18), ("-1", -1.0)] {
            assert_eq!(quantity(text), Some(amount), "{text}");
        }
        for text in ["", "1K", "1GB", "1MiB", "1 Gi", "1gi", "Mi", "10%"] {
            assert_eq!(quantity(text), None, "{text}");
        }
    }
}
