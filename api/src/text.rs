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

/// The known word that this one is likely a slip for: it differs in a third of its letters at most, or is a part of it.
fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let bare =
        |text: &str| text.chars().filter(|c| !matches!(c, '_' | '-')).take(64).collect::<String>().to_lowercase();
    let word = bare(word);
    let rank = |candidate: &'a str| {
        let other = bare(candidate);
        let (distance, longer) = (strsim::osa_distance(&word, &other), word.len().max(other.len()));
        let is_part =
            word.len().min(other.len()) >= 4.max(longer / 2) && (other.contains(&word) || word.contains(&other));
        (3 * distance <= longer || is_part).then_some((distance, candidate))
    };
    known.into_iter().filter_map(rank).min().map(|(_, candidate)| candidate)
}

/// The end of a sentence that suggests the [`nearest`] word.
pub fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    nearest(word, known).map(|other| format!("; did you mean `{other}`?"))
}

/// Sorts node-2 before node-10.
pub fn natural_key(name: &str) -> Vec<(usize, String)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |run: &[u8]| {
        let digits = run.iter().skip_while(|byte| **byte == b'0').filter(|byte| byte.is_ascii_digit()).count();
        (digits, String::from_utf8_lossy(run).into_owned())
    };
    runs.map(key).collect()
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
    fn a_word_is_suggested_only_if_it_is_near() {
        let known = ["install", "kubelet", "kube_proxy", "node", "name", "kube-apiserver", "time"];
        for (word, expected) in [
            ("firewall", None),
            ("sshd", None),
            ("e", None),
            ("timeout_seconds", None),
            ("kubelt", Some("kubelet")),
            ("KubeProxy", Some("kube_proxy")),
            ("nmae", Some("name")),
            ("apiserver", Some("kube-apiserver")),
            ("installation", Some("install")),
        ] {
            assert_eq!(nearest(word, known), expected, "{word}");
        }
    }

    #[test]
    fn numbers_in_names_sort_by_their_value() {
        let mut names = ["node-10", "node-2b", "node", "node-2", "edge-007", "edge-10", "node-2a"];
        names.sort_by_key(|name| natural_key(name));
        assert_eq!(names, ["edge-007", "edge-10", "node", "node-2", "node-2a", "node-2b", "node-10"]);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(brief("ééééé", 3), "ééé...");
        assert_eq!(brief("ééé", 3), "ééé");
    }
}
