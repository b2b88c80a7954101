//! The page's markup. The template escapes every value, and `shown` makes what is invisible in it visible.

use billet_api::identity::record::Record;
use billet_api::text;
use maud::{DOCTYPE, Markup, html};

use super::sessions::{Draft, Outcome, Session};
use crate::client::review::{Entry, State};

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
                title { "Billet: review hosts" }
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

/// With no `entries` if they cannot be read.
pub fn hosts(session: &Session, outcomes: &[Outcome], entries: Option<&[Entry]>) -> String {
    let nonce = html! { input type="hidden" name="nonce" value=(session.nonce); };
    let corner = html! {
        form method="post" action="/sign-out" { (nonce) span { (shown(&session.user)) } button.plain { "Sign out" } }
    };
    let (approved, waiting): (Vec<&Entry>, Vec<&Entry>) =
        entries.unwrap_or_default().iter().partition(|entry| entry.has_host);
    let main = html! {
        @for outcome in outcomes {
            @match outcome {
                Ok(news) => p.done role="status" { (shown(news)) },
                Err(cause) => (alert(cause)),
            }
        }
        @if entries.is_some() {
            h2 { "Awaiting review (" (waiting.len()) ")" }
            @if waiting.is_empty() { p.quiet { "No machine is waiting. Load this page again to look for new ones." } }
            @for entry in &waiting {
                @if let Some(record) = &entry.record { (candidate(entry, record, session, &nonce)) }
            }
            h2 { "Approved (" (approved.len()) ")" }
            @for entry in &approved {
                details.card {
                    summary { (title(entry)) }
                    @if let Some(record) = &entry.record { (facts(entry, record)) }
                }
            }
        }
    };
    frame(&corner, &main)
}

fn title(entry: &Entry) -> Markup {
    let state = match (entry.state, entry.ready) {
        (State::Approved, Some(true)) => "ready",
        (State::Approved, Some(false)) => "not ready",
        (State::Approved, None) => "no node yet",
        (State::Pending, _) => "pending",
        (State::Rejected, _) => "rejected",
        (State::Conflict, _) => "conflict",
        (State::Unverified, _) => "unverified",
    };
    html! {
        strong { (shown(&entry.name)) } " " span.state data-state=(state) { (state) }
        @if let Some(cause) = &entry.cause { " " span.cause { (shown(cause)) } }
    }
}

/// Its fingerprint is left out: it proves something only if it comes from the machine.
fn candidate(entry: &Entry, record: &Record, session: &Session, nonce: &Markup) -> Markup {
    let key = record.statement.key;
    let draft = session.draft(key).unwrap_or_else(|| Draft::new(&entry.name, ""));
    html! {
        section.card data-host=(entry.name) {
            h3 { (title(entry)) }
            (facts(entry, record))
            form.approve method="post" action="/approve" {
                (nonce)
                input type="hidden" name="key" value=(key.to_string());
                label.wide { "Fingerprint, from the machine's own screen" input name="fingerprint" required autocomplete="off" spellcheck="false"; }
                label { "Name" input name="name" value=(draft.name); }
                label { "Instance group" input name="group" value=(draft.group); }
                button { "Approve" }
            }
        }
    }
}

fn facts(entry: &Entry, record: &Record) -> Markup {
    let seen = entry.last_seen.map(|then| format!("{} ago", text::span(crate::now().saturating_sub(then))));
    let mut rows = vec![
        ("Fingerprint", if entry.has_host { record.fingerprint().to_string() } else { String::new() }),
        ("Instance group", record.instance_group.clone().unwrap_or_default()),
        ("Pod ranges", text::list(&record.pod_cidrs)),
        ("From", text::list(entry.source)),
        ("Seen", seen.unwrap_or_default()),
    ];
    rows.extend(record.statement.facts.rows());
    html! { dl { @for (title, value) in rows.iter().filter(|(_, value)| !value.is_empty()) { dt { (title) } dd { (shown(value)) } } } }
}
