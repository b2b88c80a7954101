//! What the page's forms do.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::Fingerprint;
use billet_api::name::HostName;
use billet_api::text;
use hyper::StatusCode;

use super::sessions::Session;
use super::{Answer, Form, Page, html};
use crate::review::Review;
use crate::{assign, ticket};

fn field<'a>(form: &'a Form, name: &str) -> &'a str {
    form.get(name).map_or("", |text| text.trim())
}

pub async fn sign_in(page: &Page, form: &Form) -> Answer {
    let attempt = async {
        let token = field(form, "token");
        ensure!(!token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()), "that is not a token");
        ensure!(page.sessions.borrow_mut().tries.allow(Instant::now()), "there are too many tries; wait a moment");
        let cluster = page.cluster.as_bearer(token)?;
        let user = ticket::whoami(&cluster).await?;
        page.sessions.borrow_mut().begin(user, cluster)
    };
    match attempt.await {
        Ok(id) => Answer::Back(Some(id)),
        Err(error) => Answer::Html(StatusCode::FORBIDDEN, html::sign_in(&format!("{error:#}"))),
    }
}

pub async fn list(session: &Session) -> Answer {
    let entries = Review::read(&session.cluster).await.map(|review| review.entries());
    let outcome = entries.as_ref().map_or_else(|error| Some(Err(format!("{error:#}"))), |_| session.outcome.take());
    Answer::Html(StatusCode::OK, html::hosts(session, outcome, entries.ok().as_deref()))
}

pub async fn approve(session: &Session, form: &Form) -> Answer {
    session.outcome.replace(Some(admit(session, form).await.map_err(|error| format!("{error:#}"))));
    Answer::Back(None)
}

async fn admit(session: &Session, form: &Form) -> Result<String> {
    let (cluster, host) = (&session.cluster, field(form, "host"));
    let fingerprint: Fingerprint =
        field(form, "fingerprint").parse().map_err(|cause| anyhow!("fingerprint: {cause}"))?;
    let name = |key: &str| {
        let given = Some(field(form, key)).filter(|text| !text.is_empty());
        given.map(str::parse::<HostName>).transpose().map_err(|cause| anyhow!("{key}: {cause}"))
    };
    let claimants =
        Review::read(cluster).await?.entries().into_iter().filter(|entry| !entry.has_host && entry.name == host);
    let found = claimants.filter_map(|entry| entry.record).find(|record| record.fingerprint() == fingerprint);
    let mut record = found.with_context(|| {
        format!("the fingerprint is not that of {host}; if you typed it right, this record is another machine's")
    })?;
    record.name = name("name")?.unwrap_or(record.name);
    record.instance_group = name("group")?.map(|group| group.to_string());

    let (review, assigned) = assign::reserve(cluster, &[record], &[], false).await?;
    let record = assigned.into_iter().next().context("no record came back")??;
    review.approve(&record, false).await?;
    assign::release(cluster, std::slice::from_ref(&record)).await;
    tracing::info!("{}: {} approved {fingerprint} on the review page", record.name, text::plain(&session.user));
    Ok(format!("{} is approved", record.name))
}
