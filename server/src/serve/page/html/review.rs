//! The cards of machines that have no Host.

use billet_api::identity::PublicKey;
use billet_api::identity::record::Record;
use maud::{Markup, html};

use super::{Scene, facts, nonce, paged, shown, state};
use crate::client::review::{Entry, State};
use crate::serve::page::place::Place;
use crate::serve::page::sessions::Draft;

/// So many cards are all open.
const FEW: usize = 3;

pub fn card_id(key: PublicKey) -> String {
    key.to_string().chars().filter(char::is_ascii_alphanumeric).take(20).collect()
}

/// `all` is the whole fleet, in which namesakes are looked for.
pub fn cards(scene: &Scene<'_>, list: &[&Entry], all: &[Entry], place: &Place, number: usize) -> Markup {
    let (entries, links) = paged(list, place, number);
    let machines: Vec<(&Entry, &Record)> =
        entries.iter().filter_map(|entry| Some((*entry, entry.record.as_ref()?))).collect();
    html! {
        @for (index, (entry, record)) in machines.iter().enumerate() {
            @let key = record.statement.key;
            @let namesakes = all.iter().filter(|other| !other.has_host && other.state != State::Rejected && other.name == entry.name).count();
            @let next = machines.get(index + 1).map_or(format!("list{number}"), |(_, next)| card_id(next.statement.key));
            @let is_open = (entry.state != State::Rejected && list.len() <= FEW) || place.card == card_id(key);
            section.card id=(card_id(key)) data-host=(entry.name) {
                details open[is_open] {
                    summary {
                        strong { (shown(&entry.name)) } " " (state(entry)) " " span.quiet { (shown(record.statement.facts.best_serial())) }
                        @if namesakes > 1 && entry.state != State::Rejected { " " span.cause { (namesakes) " machines propose this name" } }
                        @if let Some(cause) = &entry.cause { " " span.cause { (shown(cause)) } }
                    }
                    (facts(scene, entry))
                    @if scene.rights.approves { (form(scene, entry, key, &Place { card: next, ..place.clone() })) }
                }
            }
        }
        (links)
    }
}

/// `next` is where the browser goes if it succeeds.
fn form(scene: &Scene<'_>, entry: &Entry, key: PublicKey, next: &Place) -> Markup {
    let draft = scene.session.draft(key).unwrap_or_else(|| Draft::new(&entry.name, ""));
    html! {
        form.approve method="post" action="/approve" {
            (nonce(scene.session))
            input type="hidden" name="key" value=(key.to_string());
            input type="hidden" name="place" value=(next.query());
            label.wide {
                "Fingerprint, from the machine's own screen"
                input name="fingerprint" required autocomplete="off" autocapitalize="characters" spellcheck="false";
            }
            label { "Name" input name="name" value=(draft.name) autocapitalize="none"; }
            label { "Instance group" input name="group" value=(draft.group) autocapitalize="none"; }
            button { "Approve" }
        }
    }
}
