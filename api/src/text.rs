//! Keeps text from a host, a file or the network from acting on the terminal that shows it.

use std::time::Duration;

/// Escapes everything that could move the cursor, start a line or reorder what a reader sees.
pub fn plain(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if is_plain(c) {
            out.push(c);
        } else {
            out.extend(c.escape_default());
        }
    }
    out
}

/// Whether [`plain`] leaves it as it is.
pub fn is_plain(c: char) -> bool {
    let is_invisible =
        matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
    !c.is_control() && !is_invisible
}

/// [`plain`], cut to at most `limit` characters and an ellipsis.
pub fn brief(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}...", plain(&text[..end])),
        None => plain(text),
    }
}

/// Lists items with commas between them.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<String>>().join(", ")
}

/// Unix seconds as RFC 3339 has them, in UTC.
pub fn timestamp(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + Duration::from_secs(seconds.min(1 << 37))).to_string()
}

/// A length of time, in its largest unit that still counts to two.
pub fn span(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

/// Makes a type with `Display` and `FromStr` a string in every file and message, checked as it is read.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.trim().parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_sequences_become_visible() {
        assert_eq!(plain("a\x1b[2J\r\nb\u{202e}é"), "a\\u{1b}[2J\\r\\nb\\u{202e}é");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(brief("ééééé", 3), "ééé...");
        assert_eq!(brief("ééé", 3), "ééé");
    }
}
