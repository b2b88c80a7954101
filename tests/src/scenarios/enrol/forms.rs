//! The fleet page's forms, sent as plain HTTP requests.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use billet_qemu::Lab;
use serde_json::json;

use super::approvals::entries_of;
use super::ranges::{PLAN, pool};
use crate::support::{Kit, Simulated, Site};

const ORIGIN: &str = "http://127.0.0.1:7445";

type Form = BTreeMap<String, String>;

/// What a browser keeps for all of its tabs.
#[derive(Clone, Default)]
struct Browser {
    cookie: String,
}

impl Browser {
    fn agent() -> ureq::Agent {
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        config.timeout_global(Some(std::time::Duration::from_secs(60))).build().into()
    }

    fn load(&self) -> Result<String> {
        Ok(Self::agent().get(ORIGIN).header("cookie", &self.cookie).call()?.body_mut().read_to_string()?)
    }

    /// Returns the page, unless the answer is a redirect.
    fn post(&mut self, path: &str, form: &Form) -> Result<Option<String>> {
        let request = Self::agent().post(format!("{ORIGIN}{path}")).header("origin", ORIGIN);
        let mut response = request.header("cookie", &self.cookie).send_form(form)?;
        if let Some(cookie) = response.headers().get("set-cookie") {
            self.cookie = cookie.to_str()?.split(';').next().unwrap_or_default().into();
        }
        if response.status().is_redirection() { Ok(None) } else { Ok(Some(response.body_mut().read_to_string()?)) }
    }

    fn submit(&mut self, path: &str, form: &Form) -> Result<String> {
        self.post(path, form)?.map_or_else(|| self.load(), Ok)
    }

    fn sign_in(&mut self, token: &str) -> Result<String> {
        let page = self.submit("/sign-in", &[("token".into(), token.into())].into())?;
        ensure!(page.contains("Awaiting review"), "{page}");
        Ok(page)
    }

    /// The form on the card that shows this serial number, as the page fills it in.
    fn card(&self, serial: &str) -> Result<Form> {
        let page = self.load()?;
        let mut cards = page.split("<section").filter_map(|rest| Some(rest.split_once("</section>")?.0));
        let card = cards.find(|card| card.contains(&format!("<dd>{serial}</dd>")));
        Ok(first_form(card.with_context(|| format!("no card has {serial}: {page}"))?))
    }
}

fn first_form(markup: &str) -> Form {
    let attribute =
        |tag: &str, name: &str| Some(tag.split_once(&format!(" {name}=\""))?.1.split_once('"')?.0.to_owned());
    let form = markup.split("</form>").next().unwrap_or_default();
    let tags = form.split("<input").skip(1).filter_map(|rest| Some(rest.split_once('>')?.0));
    tags.filter_map(|tag| Some((attribute(tag, "name")?, attribute(tag, "value").unwrap_or_default()))).collect()
}

fn filled(mut form: Form, fields: &[(&str, &str)]) -> Form {
    form.extend(fields.iter().map(|(name, text)| (name.to_string(), text.to_string())));
    form
}

fn waiting(site: &Site, name: &str, serial: &str) -> Result<Simulated> {
    let host = Simulated::with_serial(site, name, serial)?;
    host.announce()?;
    Ok(host)
}

/// Sends the forms at the same moment, and returns the page that is loaded after all of them.
fn at_once(browser: &Browser, forms: [Form; 2]) -> Result<String> {
    std::thread::scope(|scope| {
        let sent = forms.map(|form| scope.spawn(move || browser.clone().post("/approve", &form)));
        sent.into_iter().try_for_each(|thread| thread.join().expect("a request does not panic").map(drop))
    })?;
    browser.load()
}

pub fn page(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &PLAN)?;
    site.serve(&["--review=127.0.0.1:7445"])?;
    let token = |name: &str| {
        site.account(name, "billet-reviewer")?;
        anyhow::Ok(site.kubectl(&["create", "token", name])?.trim().to_owned())
    };
    let tokens = [token("ann")?, token("bo")?];
    let mut browser = Browser::default();
    browser.sign_in(&tokens[0])?;
    as_a_reader(&site, &browser)?;
    at_once_under_two_names(&site, &browser)?;
    site.apply(&pool("gpu", json!({ "cidr": "10.244.0.0/16", "instanceGroup": "gpu" })))?;
    two_machines_under_one_name(&site, &mut browser)?;
    two_tabs(&site, &tokens)
}

/// A reader is shown no form, and sends a reviewer's.
fn as_a_reader(site: &Site, reviewer: &Browser) -> Result<()> {
    let (host, mut reader) = (waiting(site, "unseen", "U-1")?, Browser::default());
    site.account("cy", "billet-reader")?;
    let mut form = first_form(&reader.sign_in(site.kubectl(&["create", "token", "cy"])?.trim())?);
    for (name, value) in filled(reviewer.card("U-1")?, &[("fingerprint", &host.fingerprint())]) {
        form.entry(name).or_insert(value);
    }
    let page = reader.submit("/approve", &form)?;
    assert!(page.contains("you may not approve hosts"), "{page}");
    assert_eq!(entries_of(site, &host)?[0]["state"], "pending");
    Ok(())
}

fn at_once_under_two_names(site: &Site, browser: &Browser) -> Result<()> {
    for round in 0..5 {
        let serial = format!("R-{round}");
        let host = waiting(site, "racer", &serial)?;
        let form = filled(browser.card(&serial)?, &[("fingerprint", &host.fingerprint())]);
        let page =
            at_once(browser, ["a", "b"].map(|side| filled(form.clone(), &[("name", &format!("{side}-{round}"))])))?;
        let entries = entries_of(site, &host)?;
        assert!(entries.len() == 1 && entries[0]["state"] == "approved", "{entries:?}");
        let winner = entries[0]["name"].as_str().unwrap_or_default();
        assert_eq!(["status", "alert"].map(|role| page.matches(&format!("role=\"{role}\"")).count()), [1, 1], "{page}");
        assert!(page.contains(&format!("{winner} approved (serial {serial}, no group, no pod range)")), "{page}");
        assert!(page.contains(&format!("approved as {winner}")), "{page}");
    }
    Ok(())
}

fn two_machines_under_one_name(site: &Site, browser: &mut Browser) -> Result<()> {
    let a = waiting(site, "twin", "S-A")?;
    let b = waiting(site, "twin", "S-B")?;
    let typed = [("fingerprint", &*b.fingerprint()), ("name", "for-a"), ("group", "gpus")];
    let page = browser.submit("/approve", &filled(browser.card("S-A")?, &typed))?;
    assert!(page.contains("the fingerprint is not that of twin on this card"), "{page}");
    for host in [&a, &b] {
        assert!(!page.contains(&host.fingerprint()) && !page.contains(&host.statement.fingerprint.label()));
        assert_eq!(entries_of(site, host)?[0]["state"], "pending");
    }

    // The refused card keeps what was typed, and the other has none of it.
    let kept = |form: Form| [form["name"].clone(), form["group"].clone(), form["fingerprint"].clone()];
    assert_eq!(kept(browser.card("S-A")?), ["for-a", "gpus", ""]);
    assert_eq!(kept(browser.card("S-B")?), ["twin", "", ""]);
    let page = browser.submit("/approve", &filled(browser.card("S-A")?, &[("fingerprint", &a.fingerprint())]))?;
    assert!(page.contains("no PodPool serves the instance group gpus"), "{page}");

    // A double click, and a third click once those two are through.
    let form = filled(browser.card("S-A")?, &[("fingerprint", &a.fingerprint()), ("group", "gpu")]);
    let given = "(serial S-A, group gpu, pod range 10.244.0.0/24)";
    let page = at_once(browser, [form.clone(), form.clone()])?;
    assert!(page.contains(&format!("for-a approved {given}")) && !page.contains("role=\"alert\""), "{page}");
    let page = browser.submit("/approve", &form)?;
    assert!(
        page.contains(&format!("for-a was already approved {given}")) && !page.contains("role=\"alert\""),
        "{page}"
    );
    assert_eq!(entries_of(site, &b)?[0]["state"], "pending");
    Ok(())
}

/// Each tab shows the sign-in form, and then each is signed in, as the same user or as another.
fn two_tabs(site: &Site, tokens: &[String; 2]) -> Result<()> {
    let host = waiting(site, "tabbed", "S-T")?;
    for second_token in tokens {
        let mut browser = Browser::default();
        let sign_out = first_form(&browser.sign_in(&tokens[0])?);
        let card = filled(browser.card("S-T")?, &[("fingerprint", &host.fingerprint())]);
        let first = browser.clone();
        browser.sign_in(second_token)?;
        let second = browser.clone();

        // The first tab's forms work for the user who loaded them, and for no other.
        let expected = if *second_token == tokens[0] { "no PodPool serves" } else { "not from your session" };
        assert!(browser.submit("/approve", &card)?.contains(expected));
        browser.submit("/sign-out", &sign_out)?;
        for copy in [&browser, &first, &second] {
            assert!(copy.load()?.contains("Kubernetes token"), "a session has outlived Sign out");
        }
        assert!(browser.submit("/sign-out", &sign_out)?.contains("Kubernetes token"));
    }
    Ok(())
}
