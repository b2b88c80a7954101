//! Where in the fleet a browser is: its search, and its page of each list. Links and forms carry it along.

use billet_api::text;

use super::Form;
use crate::client::review::Entry;
use crate::client::review::selector::Selector;

pub const PAGE_SIZE: usize = 50;

#[derive(Clone, Default)]
pub struct Place {
    pub search: String,
    /// Of the approved, the waiting and the rejected hosts, from 0.
    pub pages: [usize; 3],
    /// The id of the card that is open, and that the browser scrolls to.
    pub card: String,
}

impl Place {
    const LISTS: [&str; 3] = ["approved", "waiting", "rejected"];

    pub fn parse(query: &str) -> Self {
        let fields: Form = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let field = |name: &str| fields.get(name).map_or("", |text| text.trim());
        Self {
            search: field("q").chars().take(200).collect(),
            pages: Self::LISTS.map(|list| field(list).parse().unwrap_or(0)),
            card: field("card").chars().filter(char::is_ascii_alphanumeric).take(20).collect(),
        }
    }

    pub fn query(&self) -> String {
        let pages = Self::LISTS
            .into_iter()
            .zip(self.pages)
            .filter(|(_, page)| *page > 0)
            .map(|(list, page)| (list, page.to_string()));
        let texts =
            [("q", self.search.clone()), ("card", self.card.clone())].into_iter().filter(|(_, text)| !text.is_empty());
        form_urlencoded::Serializer::new(String::new()).extend_pairs(pages.chain(texts)).finish()
    }

    pub fn url(&self) -> String {
        format!("/?{}#{}", self.query(), self.card)
    }

    pub fn searching(search: String) -> Self {
        Self { search, ..Self::default() }
    }

    /// A word with `=`, or one that begins with `!`, is a selector's term. Any other must occur in what a row shows.
    pub fn filter<'a>(&self, entries: &'a [Entry], now: u64) -> Result<Vec<&'a Entry>, String> {
        let (terms, words): (Vec<&str>, Vec<&str>) =
            self.search.split_whitespace().partition(|word| word.contains('=') || word.starts_with('!'));
        let selector = if terms.is_empty() { Selector::default() } else { terms.join(",").parse()? };
        selector.check(entries)?;
        let words: Vec<String> = words.into_iter().map(str::to_lowercase).collect();
        let has_words = |entry: &Entry| {
            let facts = entry
                .record
                .iter()
                .flat_map(|record| [record.statement.facts.best_serial(), &record.statement.facts.product]);
            let problem = entry.first_problem(now).map(|problem| format!("{} {}", problem.step, problem.detail));
            let own = [
                &*entry.name,
                entry.group(),
                &text::list(entry.source),
                &text::list(&entry.release),
                &text::list(problem),
                &text::list(facts),
            ]
            .join(" ")
            .to_lowercase();
            words.iter().all(|word| own.contains(word))
        };
        Ok(entries
            .iter()
            .filter(|entry| selector.matches(entry, now) && (words.is_empty() || has_words(entry)))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_form_can_lead_only_back_to_this_page() {
        let place = Place::parse("q=a+%0D%0Ab%26c&waiting=2&approved=-1&card=//evil.test/%23&other=1");
        assert_eq!(place.url(), "/?waiting=2&q=a+%0D%0Ab%26c&card=eviltest#eviltest");
    }
}
