//! A site with no way out.

use anyhow::Result;
use billet_image::oci;
use billet_qemu::network::{self, BRIDGE, IPV4};
use billet_qemu::pki::Authority;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, Process, output, system_command};
use billet_wire::LinkError;
use serde_json::json;

use crate::support::servers::PROXY_PORT;
use crate::support::{Host, Kit, Simulated, Site, pods, registry};

const PASSWORD: &str = "open sesame";
/// The user `puller`, with that password under bcrypt.
const USERS: &str = "puller:$2b$04$Glcm/lQ4al3I4D8./qPos.jTF9fsSTsO5lULiwKoe7QZpCP/6L/Ae\n";
/// Only the proxy can reach this.
const FAR: &str = "198.51.100.7";

/// The lab's images again, over TLS from an authority of its own. Returns that authority's certificate too.
fn private_registry(site: &Site, name: &str, port: u16, needs_login: bool) -> Result<(Process, String)> {
    let authority = Authority::new()?;
    let pem = site.lab.write(&format!("{name}.pem"), authority.issue(name, "registries", &[name])?)?;
    let mut settings = json!({
        "version": "0.1",
        "storage": { "filesystem": { "rootdirectory": "registry" } },
        "http": { "addr": format!(":{port}"), "tls": { "certificate": pem, "key": pem } },
    });
    if needs_login {
        settings["auth"] = json!({ "htpasswd": { "realm": "lab", "path": site.lab.write("users", USERS)? } });
    }
    let mut command = site.kit.tools.command("docker-registry", "docker-registry")?;
    command.args(["serve", &site.lab.write(&format!("{name}.json"), settings.to_string())?]);
    Ok((site.until_it_says(name, command, "listening on")?, authority.certificate()))
}

/// Packs an image that has a folder of this name. Returns the archive's path and the image's digest.
fn archive(site: &Site, folder: &str) -> Result<(String, String)> {
    let image = registry::busybox(&site.kit.tools, &[folder])?;
    std::fs::create_dir_all(site.lab.path(&format!("{folder}/blobs/sha256")))?;
    for (path, bytes) in image.layout() {
        site.lab.write(&format!("{folder}/{path}"), bytes)?;
    }
    let file = site.lab.path(&format!("{folder}.tar.gz")).display().to_string();
    output(system_command("tar", "tar")?.current_dir(site.lab.path(folder)).args(["-czf", &file, "."]))?;
    Ok((file, oci::digest(&image.manifest)))
}

/// An image with two container images built in, and the name of the one that has only a digest.
fn preloading_machine(site: &Site) -> Result<(Machine, String)> {
    let (tagged, _) = archive(site, "preloaded")?;
    let (untagged, digest) = archive(site, "pinned")?;
    let name = format!("pinned.test/app@{digest}");
    let preloads = [format!("--preload=built-in.test:444/app:1={tagged}"), format!("--preload={name}={untagged}")];
    output(site.kit.image_command(&site.lab.path("image")).args(preloads))?;
    Ok((site.machine(1, "")?, name))
}

/// Pods start from a preloaded image, through a mirror with a private CA and a login, and through a proxy.
pub fn site(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let (mirror, mirror_ca) = private_registry(&site, "mirror.closed.test", 5443, true)?;
    let (_far, far_ca) = private_registry(&site, FAR, 5444, false)?;
    let proxy = site.proxy("surfer", "wave")?;
    network::ip(&format!("address add {FAR}/32 dev lo"))?;
    site.nft(&format!(
        "table ip lab {{\nchain in {{\ntype filter hook input priority 0;\niifname {BRIDGE} ip daddr {FAR} drop\n}}\n}}"
    ))?;

    let secret = |words: &[&str]| site.kubectl(&[&["-n", "billet-secrets", "create", "secret"], words].concat());
    let password = format!("--docker-password={PASSWORD}");
    secret(&[
        "docker-registry",
        "mirror",
        "--docker-server=mirror.closed.test:5443",
        "--docker-username=puller",
        &password,
    ])?;
    secret(&[
        "generic",
        "proxy",
        "--type=kubernetes.io/basic-auth",
        "--from-literal=username=surfer",
        "--from-literal=password=wave",
    ])?;
    let config = format!(
        "network.hosts.'mirror.closed.test' = ['{IPV4}']\ntrust.ca = '''{far_ca}'''\n\
         proxy = {{ url = 'http://{IPV4}:{PROXY_PORT}', bypass = ['closed.test'] }}\n\
         [registries.'images.test']\nmirrors = ['https://mirror.closed.test:5443']\nca = '''{mirror_ca}'''"
    );
    site.host_config("site", json!({}), &config)?;
    site.host_config("logins", json!({ "instanceGroup": "edge", "secrets": ["mirror", "proxy"] }), "")?;

    // Nothing goes to a host that is not approved, and no secret to one that it is not meant for.
    let other = Simulated::new(&site, "other")?;
    other.announce()?;
    assert!(matches!(other.provision(), Err(LinkError::Refused { status: 403, .. })));
    other.approve(&site)?;
    let given = other.provision()?;
    assert!(given.layers.len() == 1 && given.registry_logins.is_empty() && given.proxy_login.is_none());

    let (machine, pinned) = preloading_machine(&site)?;
    let mut host = Host::boot(lab, &machine)?;
    host.name = host.listed(&site)?["name"].as_str().unwrap_or_default().into();
    site.billet(&["host", "approve", &host.name, "--fingerprint", &host.fingerprint, "--instance-group", "edge"])?;
    host.ready(&site)?;
    for (name, image) in [
        ("preloaded", "built-in.test:444/app:1"),
        ("pinned", &pinned),
        ("mirrored", "images.test/busybox:1"),
        ("far", &format!("{FAR}:5444/busybox:1")),
    ] {
        let mut pod = pods::web(name);
        pod["spec"]["containers"][0]["image"] = json!(image);
        site.run(&pod)?;
    }
    site.exec("preloaded", "test -d /preloaded")?;
    site.exec("pinned", "test -d /pinned")?;
    assert!(
        mirror.log().lines().any(|line| line.contains("/v2/busybox/blobs/") && line.contains("authorized request"))
    );
    assert!(proxy.log().contains(&format!("CONNECT {FAR}:5444")) && !proxy.log().contains("closed.test"));
    assert!(host.vm.find(PASSWORD).is_none());
    let published =
        site.billet(&["config", "show", &host.name])? + &site.kubectl(&["get", "hostreports", "-A", "-o", "yaml"])?;
    assert!(published.contains("proxy.url") && !published.contains(PASSWORD), "{published}");
    host.untroubled()
}
