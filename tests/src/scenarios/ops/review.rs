//! The review page, in a browser.

use anyhow::{Context, Result};
use billet_api::identity::statement::{Facts, Statement};
use billet_qemu::Lab;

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
    sign_in(&reader?)?;
    assert!(approve("shop-2", &[("fingerprint", &new.fingerprint())])?.contains("is forbidden"));
    assert!(browser.submit("header form", &[])?.contains("Kubernetes token"));

    let shown = sign_in(&reviewer?)?;
    for text in ["Awaiting review (2)", "Approved (1)", "EX-1002", "conflict", HOSTILE] {
        assert!(shown.contains(text), "{text} in {shown}");
    }
    assert_eq!(browser.script("return document.querySelectorAll('img, b').length + document.cookie")?, "0");
    assert!(!browser.script("return document.documentElement.outerHTML")?.to_string().contains(&new.fingerprint()));
    browser.photograph(&kit.picture("review-page.png")?)?;
    let mistaken = approve("shop-2", &[("fingerprint", &twin.fingerprint()), ("group", "shops")])?;
    assert!(mistaken.contains("is not that of shop-2"));
    assert!(approve("shop-1", &[("fingerprint", &twin.fingerprint())])?.contains("choose another name"));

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
    Ok(())
}
