//! Picks hosts by terms such as `group=shops,release!=1.1.0`.

use std::str::FromStr;

use billet_api::text;
use wildmatch::WildMatch;

use super::Entry;

/// What a term can ask about, beside a label of the Host.
const FIELDS: [&str; 7] = ["config", "group", "name", "node", "problem", "release", "state"];
const MAX_LENGTH: usize = 1024;

/// All of its terms must hold. With none, it takes every host.
#[derive(Debug, Clone, Default)]
pub struct Selector(Vec<Term>);

#[derive(Debug, Clone)]
struct Term {
    key: String,
    /// `None` asks only for any value.
    pattern: Option<WildMatch>,
    is_negated: bool,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(all: &str) -> Result<Self, String> {
        if all.len() > MAX_LENGTH {
            return Err(format!("a selector may have at most {MAX_LENGTH} characters"));
        }
        all.split(',').map(|term| term.trim().parse()).collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for Term {
    type Err = String;

    fn from_str(term: &str) -> Result<Self, String> {
        let (key, value, is_negated) = match (term.split_once("!="), term.split_once("==").or(term.split_once('='))) {
            (Some((key, value)), _) => (key, Some(value), true),
            (None, Some((key, value))) => (key, Some(value), false),
            (None, None) => (term.trim_start_matches('!'), None, term.starts_with('!')),
        };
        let (key, value) = (key.trim(), value.map(str::trim));
        // An empty value is what a shell makes of a variable that is not set, and `!=` would then take every host.
        let is_plain = |word: &str| !word.is_empty() && !word.contains([' ', '=', '!', '(', ')']);
        if !is_plain(key) || !value.is_none_or(is_plain) {
            return Err(format!("{:?} is not of the form KEY=VALUE, KEY!=VALUE, KEY or !KEY", text::brief(term, 80)));
        }
        let choices: &[&str] = match key {
            "config" => &["applied", "pending", "failed"],
            "node" => &["Ready", "NotReady"],
            "state" => &["approved", "pending", "rejected", "conflict", "unverified"],
            _ => &[],
        };
        let pattern = value.map(WildMatch::new);
        if !choices.is_empty()
            && pattern.as_ref().is_some_and(|pattern| !choices.iter().any(|choice| pattern.matches(choice)))
        {
            return Err(format!("{key} is one of {}", text::list(choices)));
        }
        Ok(Self { key: key.into(), pattern, is_negated })
    }
}

fn value(entry: &Entry, key: &str, now: u64) -> Option<String> {
    match key {
        "config" => entry.config.as_ref().map(|state| state.name().into()),
        "group" => (!entry.group().is_empty()).then(|| entry.group().into()),
        "name" => Some(entry.name.clone()),
        "node" => entry.ready.map(|ready| if ready { "Ready" } else { "NotReady" }.into()),
        "problem" => entry.first_problem(now).map(|problem| problem.step),
        "release" => entry.release.clone(),
        "state" => Some(entry.state.name().into()),
        label => entry.label(label).map(String::from),
    }
}

impl Selector {
    pub fn matches(&self, entry: &Entry, now: u64) -> bool {
        self.0.iter().all(|Term { key, pattern, is_negated }| {
            value(entry, key, now).is_some_and(|own| pattern.as_ref().is_none_or(|pattern| pattern.matches(&own)))
                != *is_negated
        })
    }

    /// A key that nothing has is taken for a slip, which with `!=` would select every host.
    pub fn check(&self, entries: &[Entry]) -> Result<(), String> {
        let is_known = |key: &str| FIELDS.contains(&key) || entries.iter().any(|entry| entry.label(key).is_some());
        let Some(Term { key, .. }) = self.0.iter().find(|term| !is_known(&term.key)) else { return Ok(()) };
        let hint = text::suggestion(key, FIELDS).unwrap_or_default();
        Err(format!("no Host has the label {key:?}, and it is none of {}{hint}", text::list(FIELDS)))
    }
}

#[cfg(test)]
mod tests {
    use billet_api::identity::record::Record;

    use super::*;
    use crate::client::review::State;
    use crate::rules::statement;

    fn entries() -> [Entry; 2] {
        let labels = [("example.com/rack".into(), "7".into())].into();
        let record = Some(Record { labels, instance_group: Some("shops".into()), ..statement(1, "shop-1").into() });
        let shop = Entry {
            record,
            release: Some("1.1.0".into()),
            ready: Some(false),
            ..Entry::new("shop-1", State::Approved, None, None)
        };
        [shop, Entry::new("new", State::Pending, None, None)]
    }

    #[test]
    fn every_term_must_hold() {
        for (text, expected) in [
            ("group=shops", "shop-1"),
            (" name == shop-* , release != 1.0.0", "shop-1"),
            ("release!=1.1.*", "new"),
            ("example.com/rack=7,node=Ready", ""),
            ("problem", "shop-1"),
            ("problem=node", "shop-1"),
            ("!group,state=pending", "new"),
        ] {
            let (selector, entries) = (text.parse::<Selector>().unwrap(), entries());
            assert_eq!(selector.check(&entries), Ok(()));
            assert_eq!(
                text::list(entries.iter().filter(|entry| selector.matches(entry, 0)).map(|entry| &entry.name)),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn a_slip_that_could_select_every_host_is_refused() {
        for (text, cause) in [
            ("", "is not of the form"),
            ("group!=", "is not of the form"),
            ("group=a,", "is not of the form"),
            ("group in (a)", "is not of the form"),
            ("node!=ready", "node is one of Ready, NotReady"),
            ("grup!=shops", "did you mean `group`?"),
        ] {
            let found = text.parse::<Selector>().and_then(|selector| selector.check(&entries())).unwrap_err();
            assert!(found.contains(cause), "{text}: {found}");
        }
    }
}
