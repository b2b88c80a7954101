//! What the page's links and forms do.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::record::Record;
use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::name::HostName;
use billet_api::text;
use hyper::StatusCode;
use tokio::time::timeout;

use super::html::{self, Scene};
use super::place::Place;
use super::rights::Rights;
use super::sessions::{Draft, Session};
use super::{Answer, Form, Page, doctor};
use crate::client::review::approval::{self, Approval};
use crate::client::review::assign::Options;
use crate::client::review::{Entry, Review};
use crate::client::tickets;
use crate::now;

/// How long a browser is left waiting for the API server.
const PATIENCE: Duration = Duration::from_secs(15);
/// How long an approval may take to come through the watch.
const LAG: Duration = Duration::from_secs(2);
const SILENT: &str = "The API server does not answer.";

fn field<'a>(form: &'a Form, name: &str) -> &'a str {
    form.get(name).map_or("", |text| text.trim())
}

/// `earlier` is the session that the browser has already, from another tab.
pub async fn sign_in(page: &Page, form: &Form, earlier: Option<&Session>) -> Answer {
    let attempt = async {
        let token = field(form, "token");
        ensure!(!token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()), "that is not a token");
        ensure!(page.sessions.borrow_mut().tries.allow(Instant::now()), "there are too many tries; wait a moment");
        let cluster = page.shared.service.cluster.as_bearer(token)?;
        let user = timeout(PATIENCE, tickets::whoami(&cluster)).await.ok().context(SILENT)??;
        page.sessions.borrow_mut().begin(user, cluster, earlier)
    };
    match attempt.await {
        Ok(id) => Answer::SignedIn(id),
        Err(error) => Answer::Html(StatusCode::FORBIDDEN, html::sign_in(&format!("{error:#}"))),
    }
}

/// The server's own copy of the cluster is shown only to those whom the API server would show the same.
async fn show(
    page: &Page,
    session: &Session,
    draw: impl AsyncFnOnce(&Scene<'_>, &[Entry]) -> (StatusCode, String),
) -> Answer {
    let outcomes = session.take_outcomes();
    let refuse = |status: StatusCode, cause: &str| Answer::Html(status, html::failure(session, &outcomes, cause));
    let rights = match timeout(PATIENCE, Rights::of(&session.cluster)).await {
        Ok(Ok(rights)) if rights.lists_hosts => rights,
        Ok(Ok(_)) => {
            return refuse(
                StatusCode::FORBIDDEN,
                "You may not list Hosts, HostReports and Nodes. The role billet-reader may.",
            );
        }
        Ok(Err(kube::Error::Api(status))) if status.code == 401 => {
            page.sessions.borrow_mut().end(Some(session), "");
            return Answer::Html(
                StatusCode::OK,
                html::sign_in("Your token has expired or was withdrawn. Sign in with another."),
            );
        }
        Ok(Err(error)) => {
            return refuse(StatusCode::BAD_GATEWAY, &session.cluster.failed("ask what you may see")(error).to_string());
        }
        Err(_) => return refuse(StatusCode::GATEWAY_TIMEOUT, SILENT),
    };
    let service = &page.shared.service;
    let entries = Review::of_view(&session.cluster, &service.view, rights.lists_configs).entries();
    let (rollout, is_connected) =
        (service.view.rollout().filter(|_| rights.reads_rollout), &|key| service.router.is_waiting(key));
    let scene = Scene { session, rights, outcomes: &outcomes, rollout: rollout.as_deref(), is_connected, now: now() };
    let (status, text) = draw(&scene, &entries).await;
    Answer::Html(status, text)
}

pub async fn fleet(page: &Page, session: &Session, place: &Place) -> Answer {
    show(page, session, async |scene, entries| (StatusCode::OK, html::fleet(scene, entries, place))).await
}

pub async fn host(page: &Page, session: &Session, name: &str) -> Answer {
    let draw = async |scene: &Scene<'_>, entries: &[Entry]| {
        let Some(entry) = entries.iter().find(|entry| entry.has_host && entry.name == name) else {
            return (StatusCode::NOT_FOUND, html::failure(session, scene.outcomes, "There is no such host."));
        };
        let is_here = entry.record.as_ref().is_some_and(|record| (scene.is_connected)(record.statement.key));
        let key = page.shared.service.view.identity.borrow().key;
        let findings = match entry.via.as_ref().map(|via| if is_here { &page.own_server } else { &via.server }) {
            _ if !scene.rights.asks_hosts => Err(anyhow!("you may not ask hosts; the role billet-reader may")),
            _ if entry.power_off.is_some() => Err(anyhow!("it is off")),
            None => Err(anyhow!("it has not called `billet serve`")),
            Some(server) => doctor::ask(session, name, server, key).await,
        };
        (StatusCode::OK, html::host(scene, entry, &findings))
    };
    show(page, session, draw).await
}

/// An approval is not given up half way. If it outlasts the browser's wait, a later page tells how it ended.
pub async fn approve(page: &Page, session: Rc<Session>, form: Form) -> Answer {
    let Ok(key) = field(&form, "key").parse::<PublicKey>() else {
        return Answer::Html(StatusCode::BAD_REQUEST, html::refusal("This form names no machine."));
    };
    let next = Place::parse(field(&form, "place"));
    let same = Place { card: html::card_id(key), ..next.clone() };
    let (shared, own) = (page.shared.clone(), session.clone());
    let work = tokio::task::spawn_local(async move {
        let entries = Review::of_view(&own.cluster, &shared.service.view, false).entries();
        let outcome = admit(&own, key, &form, entries).await;
        match &outcome {
            Ok(_) => own.forget_draft(key),
            Err(_) => own.keep_draft(key, Draft::new(field(&form, "name"), field(&form, "group"))),
        }
        let deadline = Instant::now() + LAG;
        while outcome.is_ok() && !shared.service.view.knows(key) && Instant::now() < deadline {
            tokio::time::sleep(LAG / 100).await;
        }
        own.tell(outcome.as_ref().map(ToString::to_string).map_err(|error| without_flags(&format!("{error:#}"))));
        outcome.is_ok()
    });
    match timeout(PATIENCE, work).await {
        Ok(Ok(true)) => Answer::Back(next),
        Ok(_) => Answer::Back(same),
        Err(_) => {
            let cause = format!("{SILENT} The approval goes on, and the list of hosts will say how it has ended.");
            Answer::Html(StatusCode::GATEWAY_TIMEOUT, html::failure(&session, &[], &cause))
        }
    }
}

/// A refusal names the command line's flags in clauses of their own.
fn without_flags(cause: &str) -> String {
    let is_flag = |word: &str| word.starts_with("--");
    cause.split("; ").filter(|clause| !clause.split(' ').any(is_flag)).collect::<Vec<&str>>().join("; ")
}

/// `key` is that of the machine whose card was filled in. Its name would not do, since several may claim one.
async fn admit(session: &Session, key: PublicKey, form: &Form, mut own: Vec<Entry>) -> Result<Approval> {
    let rights = Rights::of(&session.cluster).await.map_err(session.cluster.failed("ask what you may do"))?;
    ensure!(rights.lists_hosts && rights.approves, "you may not approve hosts; the role billet-reviewer may");
    let fingerprint: Fingerprint =
        field(form, "fingerprint").parse().map_err(|cause| anyhow!("fingerprint: {cause}"))?;
    let given = |input: &str, title: &str| match field(form, input) {
        "" => Ok(None),
        typed => typed.parse::<HostName>().map(Some).map_err(|cause| anyhow!("{title}: {cause}")),
    };
    let name = given("name", "name")?;
    let instance_group = given("group", "instance group")?.map(|group| group.to_string());
    // Approved machines count too: the second click of a double click finds its machine among them.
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
            "{approval} by {} on the fleet page, with fingerprint {fingerprint}",
            text::plain(&session.user)
        );
    }
    Ok(approval)
}
