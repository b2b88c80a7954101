//! The fleet: its health, its releases, its rollout and its hosts.

use std::collections::BTreeMap;

use billet_api::text;
use maud::{Markup, html};

use super::{Scene, alert, paged, review, seen, shown, signed_in, state};
use crate::client::review::{Entry, State};
use crate::crds::rollout::{self, Rollout};
use crate::serve::page::place::Place;

/// Of releases, and of the rollout's lines.
const MAX_SHOWN: usize = 12;

pub fn fleet(scene: &Scene<'_>, entries: &[Entry], place: &Place) -> String {
    let found = place.filter(entries, scene.now);
    let (approved, others): (Vec<&Entry>, Vec<&Entry>) = found.iter().flatten().partition(|entry| entry.has_host);
    let (rejected, waiting): (Vec<&Entry>, Vec<&Entry>) =
        others.into_iter().partition(|entry| entry.state == State::Rejected);
    let (rows, links) = paged(&approved, place, 0);
    let main = html! {
        (summary(scene, entries))
        @if let Some(rollout) = scene.rollout { (progress(rollout)) }
        form.search role="search" {
            input type="search" name="q" value=(place.search) aria-label="Search" placeholder="A name, a serial number, or group=shops release!=1.1.0";
            button { "Search" }
        }
        @if let Err(cause) = &found { (alert(cause)) }
        h2 #list1 { "Awaiting review (" (waiting.len()) ")" }
        @if waiting.is_empty() { p.quiet { "None. Load this page again to look for new machines." } }
        @else if !scene.rights.approves { p.quiet { "You may not approve hosts. The role billet-reviewer may." } }
        (review::cards(scene, &waiting, entries, place, 1))
        h2 #list0 { "Approved (" (approved.len()) ")" }
        @if !rows.is_empty() {
            .card.scrolls { table {
                tr { @for title in ["Name", "State", "Group", "Release", "Config", "Seen", "Problem"] { th { (title) } } }
                @for entry in rows { (row(scene, entry)) }
            } }
        }
        (links)
        @if !rejected.is_empty() {
            h2 #list2 { "Rejected (" (rejected.len()) ")" }
            (review::cards(scene, &rejected, entries, place, 2))
        }
    };
    signed_in(scene.session, scene.outcomes, &main)
}

fn row(scene: &Scene<'_>, entry: &Entry) -> Markup {
    html! {
        tr {
            td { a href={ "/hosts/" (entry.name) } { (shown(&entry.name)) } }
            td { (state(entry)) }
            td { (shown(entry.group())) }
            td { (shown(&text::list(&entry.release))) }
            td { (text::list(entry.config.as_ref().map(|config| config.name()))) }
            td { (seen(scene, entry)) }
            td.long.cause { @if let Some(problem) = entry.first_problem(scene.now) { (shown(&problem.step)) ": " (text::brief(&problem.detail, 120)) } }
        }
    }
}

fn summary(scene: &Scene<'_>, entries: &[Entry]) -> Markup {
    let hosts = || entries.iter().filter(|entry| entry.has_host);
    let mut releases: BTreeMap<&str, usize> = BTreeMap::new();
    hosts().filter_map(|entry| entry.release.as_deref()).for_each(|release| *releases.entry(release).or_default() += 1);
    let mut releases = Vec::from_iter(releases);
    releases.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let tile = |count: usize, title: &str, search: String| html! { a.card href=(Place::searching(search).url()) { strong { (count) } (shown(title)) } };
    html! {
        .tiles {
            (tile(hosts().count(), "approved", String::new()))
            (tile(hosts().filter(|entry| entry.ready == Some(true)).count(), "Ready", "node=Ready".into()))
            (tile(hosts().filter(|entry| entry.first_problem(scene.now).is_some()).count(), "with a problem", "problem=*".into()))
            @for (release, count) in releases.into_iter().take(MAX_SHOWN) { (tile(count, &format!("on {release}"), format!("release={release}"))) }
        }
    }
}

fn progress(Rollout { spec, state, .. }: &Rollout) -> Markup {
    let done: usize = state.done.values().sum();
    let goal = spec.target.as_ref().map_or("a config".into(), |target| target.release.to_string());
    html! {
        .card #rollout {
            strong { "Rollout of " (shown(&goal)) ": " (format!("{:?}", state.phase)) }
            " " progress value=(done) max=((done + state.left).max(1)) {} " " (done) " done, " (state.left) " left"
            @for line in state.news_since(&rollout::State::default()).iter().take(MAX_SHOWN) { .quiet { (shown(line)) } }
        }
    }
}
