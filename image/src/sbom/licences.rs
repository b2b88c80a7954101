//! From the licence names of Debian, conda and Cargo to SPDX expressions.

use std::collections::BTreeSet;

/// SPDX's id for a name, if there is no doubt about it.
fn id(name: &str) -> Option<&'static str> {
    let (base, or_later) = name.strip_suffix('+').map_or((name, false), |base| (base, true));
    let base = if base == "Expat" { "MIT".into() } else { base.replace("-clause", "-Clause") };
    // Debian leaves out a version's `.0`.
    let spellings = [format!("{base}.0"), base];
    let gnu = spellings.iter().map(|name| format!("{name}-{}", if or_later { "or-later" } else { "only" }));
    let found = gnu.chain(spellings.iter().filter(|_| !or_later).cloned()).find_map(|name| spdx::license_id(&name));
    found.filter(|id| !id.is_deprecated()).map(|id| id.name)
}

/// `None` if any part of it is unknown to SPDX.
pub fn expression(text: &str) -> Option<String> {
    if spdx::Expression::parse(text).is_ok() {
        return Some(text.into());
    }
    let text = text.replace('/', " or ");
    let words = text.split_whitespace().map(|word| match word {
        "or" => Some("OR"),
        "and" => Some("AND"),
        name => id(name),
    });
    Some(words.collect::<Option<Vec<&str>>>()?.join(" ")).filter(|joined| spdx::Expression::parse(joined).is_ok())
}

/// All that a Debian copyright file names. `own` stands for the rest, and for a file that only people can read.
pub fn of_debian(copyright: &str, own: &str) -> String {
    // A paragraph that only gives a licence's text would turn a choice of licences into a demand for both.
    let in_use = copyright.split("\n\n").filter(|paragraph| !paragraph.trim_start().starts_with("License:"));
    let names = in_use.flat_map(str::lines).filter_map(|line| line.strip_prefix("License:"));
    let term = |name: &str| match expression(name.trim()) {
        Some(known) if known.contains(' ') => format!("({known})"),
        known => known.unwrap_or(own.into()),
    };
    let terms: BTreeSet<String> = names.filter(|_| copyright.starts_with("Format:")).map(term).collect();
    if terms.is_empty() { own.into() } else { Vec::from_iter(terms).join(" AND ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_translated_exactly_or_not_at_all() {
        for (name, expected) in [
            ("GPL-2", Some("GPL-2.0-only")),
            ("LGPL-2.1+", Some("LGPL-2.1-or-later")),
            ("Expat or BSD-3-clause", Some("MIT OR BSD-3-Clause")),
            ("MIT/Apache-2.0", Some("MIT OR Apache-2.0")),
            ("Apache-2.0 WITH LLVM-exception", Some("Apache-2.0 WITH LLVM-exception")),
            ("GPL-2 with Linux-syscall-note exception", None),
            ("BSD", None),
            ("GPL", None),
            ("", None),
        ] {
            assert_eq!(expression(name).as_deref(), expected, "{name}");
        }
    }

    #[test]
    fn a_copyright_file_keeps_its_choices_and_its_own_terms() {
        let file = "Format: 1.0\n\nFiles: *\nLicense: Expat or GPL-2+\n\nFiles: blob\nLicense: binary\n Use it.\n\n\
                    License: Expat\n Text.\n\nLicense: GPL-2+\n Text.\n";
        assert_eq!(of_debian(file, "LicenseRef-a"), "(MIT OR GPL-2.0-or-later) AND LicenseRef-a");
        assert_eq!(of_debian("This is free.\nLicense: Expat\n", "LicenseRef-a"), "LicenseRef-a");
    }
}
