//! The fleet page, in a browser.

use anyhow::{Context, Result};
use billet_api::identity::statement::{Facts, Statement};
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use crate::support::browser::Browser;
use crate::support::{Kit, Simulated, Site, refused};

const PAGE: &str = "https://127.0.0.1:7445/";
const HOSTILE: &str = "<img src=x onerror=\"document.title='run'\"><b>";

fn announced(site: &Site, name: &str, serial: &str) -> Result<Simulated> {
    let mut host = Simulated::new(site, name)?;
    let [vendor, product, cpu, architecture] = ["Example", "Edge 200", "4-core 2.0 GHz", "x86_64"].map(String::from);
    let mut facts = Facts {
        vendor,
        product,
        cpu,
        architecture,
        serial: serial.into(),
        cpus: 4,
        memory_bytes: 8 << 30,
        ..Facts::default()
    };
    (facts.image.version, facts.image.kubernetes) = (env!("CARGO_PKG_VERSION").into(), "1.34.3".into());
    host.statement = Statement::sign(&host.key, &host.statement.name, &facts)?;
    host.announce()?;
    Ok(host)
}

/// Sign-in, facts and conflicts, a host's text as text, approval by fingerprint, and forms from elsewhere.
pub fn page(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    refused(&mut site.command(&["serve", "--review=192.0.2.1:7445"]), "tokens would cross the network in clear")?;
    let pem = lab.write("review.pem", site.cluster.issue("review", "none", &["127.0.0.1"])?)?;
    site.serve(&["--review=127.0.0.1:7445", "--review-cert", &pem, "--review-key", &pem])?;
    announced(&site, "shop-1", "EX-1001")?.approve(&site)?;
    let (new, twin) = (announced(&site, "shop-2", "EX-1002")?, announced(&site, "shop-1", HOSTILE)?);
    let [reader, reviewer] = ["reader", "reviewer"].map(|name| {
        site.account(name, &format!("billet-{name}")).and_then(|_| site.kubectl(&["create", "token", name]))
    });
    let approved = || anyhow::Ok(site.hosts()?.iter().filter(|host| host["state"] == "approved").count());

    let browser = Browser::start(lab)?;
    let sign_in =
        |token: &str| browser.open(PAGE).and_then(|()| browser.submit("main form", &[("token", token.trim())]));
    let approve = |host: &str, fields: &[(&str, &str)]| browser.submit(&format!("[data-host={host}] form"), fields);
    let shown = sign_in("wrong")?;
    assert!(shown.contains("Unauthorized") && !shown.contains("shop-"), "{shown}");
    let (reader, reviewer) = (reader?, reviewer?);
    sign_in(&reader)?;
    assert_eq!(browser.script("return document.querySelectorAll('form.approve').length")?, 0);
    assert!(browser.submit("header form", &[])?.contains("Kubernetes token"));

    let shown = sign_in(&reviewer)?;
    for text in ["Awaiting review (2)", "Approved (1)", "EX-1002", "conflict", HOSTILE] {
        assert!(shown.contains(text), "{text} in {shown}");
    }
    assert_eq!(browser.script("return document.querySelectorAll('img, b').length + document.cookie")?, "0");
    assert!(!browser.script("return document.documentElement.outerHTML")?.to_string().contains(&new.fingerprint()));
    browser.photograph(&kit.picture("review-page.png")?)?;
    let mistaken = approve("shop-2", &[("fingerprint", &twin.fingerprint()), ("group", "shops")])?;
    assert!(mistaken.contains("is not that of shop-2"));
    let taken = approve("shop-1", &[("fingerprint", &twin.fingerprint())])?;
    assert!(taken.contains("choose another name") && !taken.contains("--"), "{taken}");

    // The registry's port is of the same site, so the cookie is sent. Even with the nonce, its form is refused.
    let nonce = browser.script("return document.querySelector('[name=nonce]').value")?;
    let nonce = nonce.as_str().context("the page has no nonce")?;
    let key = new.statement.key.to_string();
    browser.open("http://127.0.0.1:5000/v2/")?;
    let form = format!(
        "<form method=post action={PAGE}approve><input name=key><input name=fingerprint><input name=nonce><button>"
    );
    browser.script(&format!("document.body.innerHTML = '{form}'"))?;
    let fields = [("key", key.as_str()), ("fingerprint", &new.fingerprint()), ("nonce", nonce)];
    assert!(browser.submit("form", &fields)?.contains("came from another site"));
    browser.open(PAGE)?;
    browser.script("document.querySelector('[data-host=shop-2] [name=nonce]').value = 'guessed'")?;
    assert!(approve("shop-2", &fields[1..2])?.contains("not from your session"));
    assert_eq!(approved()?, 1);

    // The card still has the group from its refusal.
    browser.open(PAGE)?;
    assert!(
        approve("shop-2", &[("fingerprint", &new.fingerprint().to_lowercase())])?
            .contains("shop-2 approved (serial EX-1002, group shops, no pod range)")
    );
    assert!(approve("shop-1", &[("fingerprint", &twin.fingerprint()), ("name", "shop-3")])?.contains("Approved (3)"));
    assert_eq!((approved()?, &site.json(&["host", "show", "shop-2"])?["instanceGroup"]), (3, &"shops".into()));

    crowd(&site, &browser)?;
    let _second = site.replica(
        "second",
        &["--listen=[::]:7446", "--review=127.0.0.1:7447", "--review-cert", &pem, "--review-key", &pem],
    )?;
    other_replica(&browser, &new, &reader)?;
    hanging(&site, &browser)
}

/// Sixty machines wait, two of them under one name, and one is rejected.
fn crowd(site: &Site, browser: &Browser) -> Result<()> {
    let hosts = (1..=60).map(|number| announced(site, &format!("node-{}", number.min(59)), &format!("S-{number}")));
    let hosts = hosts.collect::<Result<Vec<Simulated>>>()?;
    site.billet(&["host", "reject", "node-1"])?;
    let shown =
        wait_for("the rejection", 30, || Ok(Some(browser.read(PAGE)?).filter(|text| text.contains("Rejected (1)"))))?;
    assert!(shown.contains("Awaiting review (59)") && shown.find("node-2 ") < shown.find("node-10 "), "{shown}");
    assert!(browser.script("return document.body.scrollHeight")?.as_u64() < Some(3500));
    assert_eq!(browser.submit("form.search", &[("q", "node-59")])?.matches("2 machines propose this name").count(), 2);
    assert!(browser.submit("form.search", &[("q", "group=shops")])?.contains("Approved (1)"));

    // On a phone, an approval leads to the next card, with its outcome in sight.
    browser.resize(375, 700)?;
    browser.open(PAGE)?;
    browser.script("document.querySelector('[data-host=node-40] details').open = true")?;
    let fits = "const field = document.querySelector('[data-host=node-40] [name=fingerprint]'); field.value = 'WWWW-'.repeat(8).slice(0, 39); \
                return innerWidth <= 375 && field.scrollWidth <= field.clientWidth && document.body.scrollWidth <= innerWidth";
    assert_eq!(browser.script(fits)?, true);
    assert!(
        browser
            .submit("[data-host=node-40] form", &[("fingerprint", &hosts[39].fingerprint())])?
            .contains("node-40 approved")
    );
    let in_sight = "return ['[role=status]', '[data-host=node-41] details[open] summary'] \
                    .map(one => document.querySelector(one).getBoundingClientRect()).every(box => box.top >= 0 && box.bottom < innerHeight)";
    assert_eq!(browser.script(in_sight)?, true);
    browser.resize(1000, 1050)
}

/// It has a session of its own, and asks a host that waits at the first.
fn other_replica(browser: &Browser, host: &Simulated, reader: &str) -> Result<()> {
    const SECOND: &str = "https://127.0.0.1:7447/";
    assert!(browser.read(SECOND)?.contains("only at the replica that you signed in to"));
    assert!(browser.submit("main form", &[("token", reader.trim())])?.contains("Approved (4)"));
    let finding = json!([{ "step": "dns", "verdict": "broken", "detail": HOSTILE, "fix": "mend the resolver" }]);
    let shown = std::thread::scope(|scope| {
        let answering = scope.spawn(|| host.answer_once(finding.to_string().into()));
        let shown = browser.read(&format!("{SECOND}hosts/shop-2"));
        answering.join().expect("a host does not panic").and(shown)
    })?;
    assert!(shown.contains("Fix dns first: mend the resolver") && shown.contains(HOSTILE), "{shown}");
    assert!(browser.read(&format!("{PAGE}hosts/shop-2"))?.contains("you may not ask hosts"));
    Ok(())
}

/// The API server stops answering during an approval, which goes through when it is back.
fn hanging(site: &Site, browser: &Browser) -> Result<()> {
    let host = announced(site, "late", "S-L")?;
    wait_for("its card", 30, || Ok(browser.read(&format!("{PAGE}?q=late"))?.find("Awaiting review (1)")))?;
    site.nft("table inet lab { chain out { type filter hook output priority 0; tcp dport 6443 drop; }; }")?;
    let shown = browser.submit("[data-host=late] form", &[("fingerprint", &host.fingerprint())])?;
    assert!(shown.contains("The API server does not answer. The approval goes on"), "{shown}");
    site.block(None)?;
    wait_for("the outcome", 120, || Ok(browser.read(PAGE)?.find("late approved (serial S-L"))).map(drop)
}
