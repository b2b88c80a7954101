//! `billet` in an operator's shell, against a real API server and with no VM.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use billet_api::config::Source;
use billet_qemu::control_plane::ADDRESS;
use billet_qemu::network::IPV4;
use billet_qemu::{Lab, network, output, system_command};
use data_encoding::{BASE64, BASE64_MIME};
use serde_json::{Value, json};

use crate::support::{Kit, Plan, Site, refused, words};

pub fn all(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::bare(kit, lab, &Plan::DUAL)?;
    lost_output(&site)?;
    release_key(&site)?;
    kubeconfigs(&site)?;
    which_cluster(&site)
}

/// A command does all its work, whatever becomes of its output.
fn lost_output(site: &Site) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    drop(reader);
    ensure!(site.command(&["install"]).stdout(writer.try_clone()?).stderr(writer).status()?.success());
    let key = site.billet(&["key", "show"]).context("the install stopped before its last step")?;
    refused(site.command(&["key", "rotate"]).stdout(File::create("/dev/full")?), "cannot write to standard output")?;
    assert_ne!(site.billet(&["key", "show"])?, key);
    Ok(())
}

/// The README's steps give hosts the key that its later steps sign with.
fn release_key(site: &Site) -> Result<()> {
    let keys = |arguments: &[&str]| -> Result<String> {
        let mut init = site.command(&["config", "init"]);
        let config = output(init.args(arguments).env_remove("BILLET_RELEASE_KEY").env("HOME", site.lab.path("")))?;
        Ok(billet_api::text::list(&Source::parse("derived", config.as_bytes())?.config().update.keys))
    };
    assert_eq!(keys(&["--no-release-key"])?, "");
    assert!(!site.lab.path("release.key").exists());
    let trusted = keys(&[])?;
    assert_eq!(output(&mut site.release(&["key", "release.key"]))?.trim(), trusted);
    assert_eq!(keys(&[])?, trusted);
    fs::remove_file(site.lab.path("release.key"))?;
    assert_eq!(keys(&["--release-key", &trusted])?, trusted);
    assert!(!site.lab.path("release.key").exists());
    Ok(())
}

fn kubeconfig(site: &Site, name: &str, cluster: Value, user: Value) -> Result<String> {
    let mut full = json!({ "server": format!("https://{ADDRESS}"), "certificate-authority": "ca.crt" });
    for (key, value) in cluster.as_object().into_iter().flatten() {
        full[key] = value.clone();
    }
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{ "name": name, "context": { "cluster": name, "user": name } }],
        "clusters": [{ "name": name, "cluster": full }],
        "users": [{ "name": name, "user": user }],
    });
    site.lab.write(&format!("{name}.kubeconfig"), config.to_string())
}

/// Each kubeconfig that kubectl takes, `billet` takes too.
fn kubeconfigs(site: &Site) -> Result<()> {
    let lab = site.lab;
    let both_take = |files: &str, proxy: &str| -> Result<()> {
        let mut kubectl = site.cluster.kubectl();
        kubectl.args(["get", "nodes"]);
        for mut command in [kubectl, site.command(&["host", "list"])] {
            command.env_remove("NO_PROXY").env_remove("no_proxy").env_remove("https_proxy");
            output(command.env("KUBECONFIG", files).env("HTTPS_PROXY", proxy)).with_context(|| files.to_owned())?;
        }
        Ok(())
    };
    let admin = json!({ "client-certificate": "admin.pem", "client-key": "admin.pem" });

    let empty =
        lab.write("empty.kubeconfig", "apiVersion: v1\nkind: Config\ncurrent-context: \"\"\nclusters: null\n")?;
    both_take(&format!("{empty}:{}", site.cluster.kubeconfig), "")?;

    site.kubectl(&words(
        "create clusterrolebinding token --clusterrole=cluster-admin --serviceaccount=default:default",
    ))?;
    lab.write("token", site.kubectl(&["create", "token", "default"])?.trim().to_owned() + "\n")?;
    both_take(&kubeconfig(site, "token", json!({}), json!({ "tokenFile": "token" }))?, "")?;

    let [ca, pem] =
        [fs::read(lab.path("ca.crt"))?, fs::read(lab.path("admin.pem"))?].map(|bytes| BASE64_MIME.encode(&bytes));
    assert!(pem.lines().count() > 1 && BASE64.decode(pem.as_bytes()).is_err());
    let cluster = json!({ "certificate-authority": null, "certificate-authority-data": ca });
    both_take(
        &kubeconfig(site, "wrapped", cluster, json!({ "client-certificate-data": pem, "client-key-data": pem }))?,
        "",
    )?;

    let door = TcpListener::bind("127.0.0.1:0")?;
    let local = json!({ "server": format!("https://{}", door.local_addr()?) });
    network::forward(door, ADDRESS);
    both_take(&kubeconfig(site, "local", local, admin.clone())?, &format!("http://{IPV4}:1"))?;

    let (proxy, tunnels) = socks_proxy()?;
    let proxied = kubeconfig(site, "socks", json!({ "proxy-url": proxy }), admin)?;
    both_take(&proxied, "")?;
    tunnels.try_iter().for_each(drop);
    site.billet(&["host", "list", "--kubeconfig", &proxied])?;
    tunnels.try_recv().context("billet went round the proxy")?;

    version_1_certificate(lab)?;
    both_take(
        &kubeconfig(site, "v1", json!({}), json!({ "client-certificate": "v1.crt", "client-key": "v1.key" }))?,
        "",
    )?;

    let plugin = json!({ "apiVersion": "client.authentication.k8s.io/v1beta1", "command": "no-such-login" });
    let missing = kubeconfig(site, "plugin", json!({}), json!({ "exec": plugin }))?;
    refused(&mut site.command(&["host", "list", "--kubeconfig", &missing]), "credential plugin no-such-login")
}

/// As most guides make an administrator's certificate.
fn version_1_certificate(lab: &Lab) -> Result<()> {
    let openssl =
        |line: &str| output(system_command("openssl", "openssl")?.args(words(line)).current_dir(lab.path("")));
    openssl("req -newkey rsa:2048 -nodes -keyout v1.key -subj /CN=old/O=system:masters -out v1.csr")?;
    let signer = "-CA client-signer.crt -CAkey client-signer.key -set_serial 7 -out v1.crt";
    // From 3.2 on, OpenSSL makes version 1 only when it is asked to.
    let help = system_command("openssl", "openssl")?.args(["req", "-help"]).output()?;
    let has_flag = String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("-x509v1");
    let verb = if has_flag { "req -x509v1" } else { "x509 -req" };
    openssl(&format!("{verb} -in v1.csr {signer}"))?;
    ensure!(openssl("x509 -in v1.crt -noout -text")?.contains("Version: 1 "), "OpenSSL made no version 1 certificate");
    Ok(())
}

/// SOCKS 5 (RFC 1928) to IPv4 addresses. Returns its URL, and a message for each tunnel.
fn socks_proxy() -> Result<(String, mpsc::Receiver<()>)> {
    fn tunnel(mut client: TcpStream, opened: &mpsc::Sender<()>) -> io::Result<()> {
        let (mut greeting, mut request) = ([0; 2], [0; 10]);
        client.read_exact(&mut greeting)?;
        client.read_exact(&mut vec![0; greeting[1].into()])?;
        client.write_all(&[5, 0])?;
        client.read_exact(&mut request)?;
        let [_, _, _, _, a, b, c, d, high, low] = request;
        let server = TcpStream::connect(std::net::SocketAddr::from(([a, b, c, d], u16::from_be_bytes([high, low]))))?;
        let _ = opened.send(());
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            std::thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
        }
        Ok(())
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("socks5://{}", listener.local_addr()?);
    let (opened, tunnels) = mpsc::channel();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(tunnel(client, &opened))));
    Ok((url, tunnels))
}

/// The lab's cluster is in the kubeconfig, and another in a cluster file.
fn which_cluster(site: &Site) -> Result<()> {
    let home = site.lab.path("home");
    let folder = site.lab.path("edge");
    fs::create_dir_all(home.join(".kube"))?;
    fs::create_dir(&folder)?;
    fs::copy(&site.cluster.kubeconfig, home.join(".kube/config"))?;
    let ranges = "pod_cidrs = ['10.244.0.0/16']\nservice_cidrs = ['10.96.0.0/12']";
    let file = format!("version = 1\nname = 'edge'\n{ranges}\n[[control_plane]]\nname = 'a'\naddress = '{IPV4}'\n");
    let file = site.lab.write("edge/cluster.toml", file)?;
    let billet = |line: &str| -> Command {
        let mut command = site.command(&words(line));
        command.env_remove("KUBECONFIG").env("HOME", &home).current_dir(&home);
        command
    };
    output(billet("cluster config").current_dir(&folder))?;
    let lab = &site.cluster.kubeconfig;
    // The lab's API server is at that address too, but cannot prove the other cluster's authority.
    let (went_to_edge, conflict) = ("invalid peer certificate", "two clusters are named: lab (https://");

    output(&mut billet("host list"))?;
    refused(&mut billet(&format!("host list --cluster {file}")), went_to_edge)?;
    refused(billet(&format!("--cluster {file} host list")).env("KUBECONFIG", lab), went_to_edge)?;
    refused(billet("host list").env("BILLET_CLUSTER", &file), went_to_edge)?;
    output(billet("host list --context lab").env("BILLET_CLUSTER", &file))?;
    output(billet("host list").env("KUBECONFIG", lab).current_dir(&folder))?;

    refused(billet("host list").current_dir(&folder), conflict)?;
    refused(billet("host list").env("KUBECONFIG", lab).env("BILLET_CLUSTER", &file), conflict)?;
    refused(&mut billet(&format!("host list --kubeconfig {lab} --cluster {file}")), conflict)?;
    refused(billet("cluster snapshot new.db --context lab").current_dir(&folder), conflict)?;

    let own = site.lab.write("edge.kubeconfig", output(billet("cluster kubeconfig").current_dir(&folder))?)?;
    refused(&mut billet(&format!("host list --kubeconfig {own} --cluster {file}")), went_to_edge)
}
