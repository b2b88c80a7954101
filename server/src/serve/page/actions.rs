//! What the page's forms do.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::record::Record;
use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::name::HostName;
use billet_api::text;
use hyper::StatusCode;

use super::sessions::{Draft, Session};
use super::{Answer, Form, Page, html};
use crate::client::review::Review;
use crate::client::review::approval::{self, Approval};
use crate::client::review::assign::Options;
use crate::client::tickets;

fn field<'a>(form: &'a Form, name: &str) -> &'a str {
    form.get(name).map_or("", |text| text.trim())
}

/// `earlier` is the session that the browser has already, from another tab.
pub async fn sign_in(page: &Page, form: &Form, earlier: Option<&Session>) -> Answer {
    let attempt = async {
        let token = field(form, "token");
        ensure!(!token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()), "that is not a token");
        ensure!(page.sessions.borrow_mut().tries.allow(Instant::now()), "there are too many tries; wait a moment");
        let cluster = page.cluster.as_bearer(token)?;
        let user = tickets::whoami(&cluster).await?;
        page.sessions.borrow_mut().begin(user, cluster, earlier)
    };
    match attempt.await {
        Ok(id) => Answer::SignedIn(id),
        Err(error) => Answer::Html(StatusCode::FORBIDDEN, html::sign_in(&format!("{error:#}"))),
    }
}

pub async fn list(session: &Session) -> Answer {
    let entries = Review::read(&session.cluster).await.map(|review| review.entries());
    let mut outcomes = session.take_outcomes();
    if let Err(error) = &entries {
        outcomes.push(Err(format!("{error:#}")));
    }
    Answer::Html(StatusCode::OK, html::hosts(session, &outcomes, entries.ok().as_deref()))
}

pub async fn approve(session: &Session, form: &Form) -> Answer {
    let Ok(key) = field(form, "key").parse::<PublicKey>() else {
        return Answer::Html(StatusCode::BAD_REQUEST, html::refusal("This form names no machine."));
    };
    match admit(session, key, form).await {
        Ok(approval) => {
            session.forget_draft(key);
            session.tell(Ok(approval.to_string()));
        }
        Err(error) => {
            session.keep_draft(key, Draft::new(field(form, "name"), field(form, "group")));
            session.tell(Err(format!("{error:#}")));
        }
    }
    Answer::Back
}

/// `key` is that of the machine whose card was filled in. Its name would not do, since several may claim one.
async fn admit(session: &Session, key: PublicKey, form: &Form) -> Result<Approval> {
    let fingerprint: Fingerprint =
        field(form, "fingerprint").parse().map_err(|cause| anyhow!("fingerprint: {cause}"))?;
    let given = |input: &str, title: &str| match field(form, input) {
        "" => Ok(None),
        typed => typed.parse::<HostName>().map(Some).map_err(|cause| anyhow!("{title}: {cause}")),
    };
    let name = given("name", "name")?;
    let instance_group = given("group", "instance group")?.map(|group| group.to_string());
    // Approved machines count too: the second click of a double click finds its machine among them.
    let mut own = Review::read(&session.cluster).await?.entries();
    own.retain(|entry| entry.record.as_ref().is_some_and(|record| record.statement.key == key));
    let card = own.first().context("this machine no longer awaits review")?.name.clone();
    let found = own.into_iter().filter_map(|entry| entry.record).find(|record| record.fingerprint() == fingerprint);
    let found = found.with_context(|| {
        format!("the fingerprint is not that of {card} on this card; if you typed it right, it is another machine's")
    })?;

    let record = Record { name: name.unwrap_or(found.name), instance_group, ..found.statement.into() };
    let approval = approval::approve(&session.cluster, record, Options::default()).await?;
    if approval.is_new {
        tracing::info!(
            "{approval} by {} on the review page, with fingerprint {fingerprint}",
            text::plain(&session.user)
        );
    }
    Ok(approval)
}
