//! The page's markup. The template escapes every value, and `shown` makes what is invisible in it visible.

mod fleet;
mod review;

use anyhow::Result;
use billet_api::identity::PublicKey;
use billet_api::ops::{Finding, Verdict};
use billet_api::text;
use maud::{DOCTYPE, Markup, html};

pub use self::fleet::fleet;
pub use self::review::card_id;
use super::place::{PAGE_SIZE, Place};
use super::rights::Rights;
use super::sessions::{Outcome, Session};
use crate::client::review::{Entry, State};
use crate::crds::rollout::Rollout;

/// What every page of someone who has signed in goes by.
pub struct Scene<'a> {
    pub session: &'a Session,
    pub rights: Rights,
    pub outcomes: &'a [Outcome],
    pub rollout: Option<&'a Rollout>,
    /// Whether a host waits at this replica.
    pub is_connected: &'a dyn Fn(PublicKey) -> bool,
    pub now: u64,
}

fn shown(text: &str) -> String {
    text::brief(text, 400)
}

fn frame(corner: &Markup, main: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Billet" }
                link rel="stylesheet" href="/style.css";
            }
            body {
                header { h1 { a href="/" { "Billet" } } (corner) }
                main { (main) }
            }
        }
    };
    page.into_string()
}

fn alert(cause: &str) -> Markup {
    html! { @if !cause.is_empty() { p.fault role="alert" { (shown(cause)) } } }
}

pub fn refusal(cause: &str) -> String {
    frame(&html! {}, &html! { (alert(cause)) p { a href="/" { "Back to the hosts" } } })
}

pub fn sign_in(fault: &str) -> String {
    let main = html! {
        (alert(fault))
        form.card method="post" action="/sign-in" {
            h2 { "Sign in" }
            label { "Kubernetes token" input name="token" type="password" required autocomplete="off" autofocus; }
            p.quiet { "Any bearer token of this cluster, such as one from " code { "kubectl create token" } ". The page can do only what that token can." }
            button { "Sign in" }
        }
    };
    frame(&html! {}, &main)
}

fn nonce(session: &Session) -> Markup {
    html! { input type="hidden" name="nonce" value=(session.nonce); }
}

fn signed_in(session: &Session, outcomes: &[Outcome], main: &Markup) -> String {
    let corner = html! {
        form method="post" action="/sign-out" { (nonce(session)) span { (shown(&session.user)) } button.plain { "Sign out" } }
    };
    let main = html! {
        .outcomes {
            @for outcome in outcomes {
                @match outcome {
                    Ok(news) => p.done role="status" { (shown(news)) },
                    Err(cause) => (alert(cause)),
                }
            }
        }
        (main)
    };
    frame(&corner, &main)
}

pub fn failure(session: &Session, outcomes: &[Outcome], cause: &str) -> String {
    signed_in(session, outcomes, &html! { (alert(cause)) p { a href="/" { "Back to the hosts" } } })
}

pub fn host(scene: &Scene<'_>, entry: &Entry, findings: &Result<Vec<Finding>>) -> String {
    let word = |verdict: Verdict| match verdict {
        Verdict::Ok => "ok",
        Verdict::Waiting => "waiting",
        Verdict::Broken => "broken",
        Verdict::Unknown => "unknown",
    };
    let main = html! {
        h2 { (shown(&entry.name)) " " (state(entry)) }
        @match findings {
            Ok(findings) => {
                @if let Some(first) = Finding::first_open(findings) { p.fault { "Fix " (first.step.name()) " first: " (shown(&first.fix)) } }
                table.card { @for finding in findings.iter().take(64) {
                    tr { th { (finding.step.name()) } td { (badge(word(finding.verdict))) } td.long { (shown(&finding.detail)) } }
                } }
            }
            Err(error) => {
                @if let Some(problem) = entry.first_problem(scene.now) { p.fault { (shown(&problem.step)) ": " (shown(&problem.detail)) } }
                p.quiet { "There is no diagnosis from the host itself: " (shown(&format!("{error:#}"))) }
            }
        }
        .card { (facts(scene, entry)) }
    };
    signed_in(scene.session, scene.outcomes, &main)
}

fn badge(word: &str) -> Markup {
    html! { span.state data-state=(word) { (word) } }
}

fn state(entry: &Entry) -> Markup {
    badge(match (entry.state, entry.ready) {
        (State::Approved, Some(true)) => "ready",
        (State::Approved, Some(false)) => "not ready",
        (State::Approved, None) => "no node yet",
        (other, _) => other.name(),
    })
}

/// A call is noted only every ten minutes, so its time is a bound.
fn seen(scene: &Scene<'_>, entry: &Entry) -> String {
    match entry.last_seen {
        _ if entry.record.as_ref().is_some_and(|record| (scene.is_connected)(record.statement.key)) => "now".into(),
        Some(then) => format!("within {}", text::span(scene.now.saturating_sub(then).next_multiple_of(60).max(120))),
        None => String::new(),
    }
}

/// A fingerprint is left out until it is approved: it proves something only if it comes from the machine.
fn facts(scene: &Scene<'_>, entry: &Entry) -> Markup {
    let Some(record) = &entry.record else { return html! {} };
    let mut rows = vec![
        ("Fingerprint", if entry.has_host { record.fingerprint().to_string() } else { String::new() }),
        ("Release", text::list(&entry.release)),
        ("Instance group", entry.group().into()),
        ("Pod ranges", text::list(&record.pod_cidrs)),
        ("From", text::list(entry.source)),
        ("Seen", seen(scene, entry)),
    ];
    rows.extend(record.statement.facts.rows());
    html! { dl { @for (title, value) in rows.iter().filter(|(_, value)| !value.is_empty()) { dt { (title) } dd { (shown(value)) } } } }
}

/// The page of one of the lists that the browser is at, and the links to its neighbours.
fn paged<'a, 'b>(all: &'a [&'b Entry], place: &Place, list: usize) -> (&'a [&'b Entry], Markup) {
    let last = all.len().saturating_sub(1) / PAGE_SIZE;
    let page = place.pages[list].min(last);
    let url = |page: usize| {
        let mut other = Place { card: format!("list{list}"), ..place.clone() };
        other.pages[list] = page;
        other.url()
    };
    let links = html! {
        @if last > 0 {
            nav {
                @if page > 0 { a href=(url(page - 1)) { "Previous" } }
                span.quiet { "Page " (page + 1) " of " (last + 1) }
                @if page < last { a href=(url(page + 1)) { "Next" } }
            }
        }
    };
    (all.chunks(PAGE_SIZE).nth(page).unwrap_or_default(), links)
}
