//! What a host may have signed: its own name, and addresses that are nobody else's.

use std::net::IpAddr;

use billet_api::enrol::message::{self, Usage};
use billet_api::name::HostName;
use ipnet::IpNet;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::oid_registry::{OID_X509_COMMON_NAME, OID_X509_ORGANIZATION_NAME};
use x509_parser::prelude::{FromDer, ParsedCriAttribute, X509Name};

use crate::crds::objects::{ByName, NodeFacts};

const MAX_CSR: usize = 4096;

/// What no kubelet's serving certificate may name.
#[derive(Debug, Clone, Default)]
pub struct Reserved {
    pub api_addresses: Vec<IpAddr>,
    /// May start with `*.`.
    pub api_names: Vec<String>,
    pub service_ranges: Vec<IpNet>,
    /// Ranges that the operator has set aside.
    pub other_ranges: Vec<IpNet>,
}

/// Checks that a request speaks for `name` alone, and returns the addresses that it asks for.
pub fn check_request(pem: &str, usage: Usage, name: &HostName) -> Result<Vec<IpAddr>, String> {
    let malformed = || "the request is not one PKCS #10 request in PEM".to_owned();
    if pem.len() > MAX_CSR
        || !pem.starts_with("-----BEGIN CERTIFICATE REQUEST-----")
        || pem.matches("-----").count() != 4
    {
        return Err(malformed());
    }
    let (_, block) = x509_parser::pem::parse_x509_pem(pem.as_bytes()).map_err(|_| malformed())?;
    let Ok(([], request)) = X509CertificationRequest::from_der(&block.contents) else { return Err(malformed()) };
    request.verify_signature().map_err(|_| "the request is not signed by its own key")?;

    let info = &request.certification_request_info;
    let mut alternatives = Vec::new();
    for attribute in info.iter_attributes() {
        let ParsedCriAttribute::ExtensionRequest(wanted) = attribute.parsed_attribute() else {
            return Err(malformed());
        };
        for extension in &wanted.extensions {
            match extension.parsed_extension() {
                ParsedExtension::SubjectAlternativeName(names) => alternatives.extend(&names.general_names),
                _ => return Err(format!("the request asks for the extension {}", extension.oid)),
            }
        }
    }
    check_identity(&info.subject, alternatives, usage, name)
}

/// Checks the signed certificate too, in case the signer read the request differently. Returns its validity.
pub fn check_issued(pem: &str, usage: Usage, name: &HostName, ips: &[IpAddr]) -> Result<(u64, u64), String> {
    let (_, block) = x509_parser::pem::parse_x509_pem(pem.as_bytes()).map_err(|error| error.to_string())?;
    let certificate = block.parse_x509().map_err(|error| error.to_string())?;
    let alternatives = certificate.subject_alternative_name().map_err(|error| error.to_string())?;
    let alternatives = alternatives.iter().flat_map(|extension| &extension.value.general_names).collect();
    if certificate.is_ca() || check_identity(certificate.subject(), alternatives, usage, name)? != ips {
        return Err("the signer issued something other than what was checked".into());
    }
    let seconds = |time: x509_parser::time::ASN1Time| u64::try_from(time.timestamp()).unwrap_or(0);
    Ok((seconds(certificate.validity().not_before), seconds(certificate.validity().not_after)))
}

/// When a host should ask again. A client certificate is replaced early, so that it can be short and still outlast an
/// outage of the server. A serving one is replaced within 15 days, so that kubelet always starts with a young one.
///
/// `chance` takes up to a fifth off the wait, so that hosts which were approved together drift apart.
pub fn renewal(usage: Usage, now: u64, not_after: u64, chance: u8) -> u64 {
    let left = not_after.saturating_sub(now);
    let wait = if usage == Usage::Client { left / 6 } else { (left / 2).min(15 * 86_400) };
    now + wait - wait * u64::from(chance) / (5 * 255)
}

fn check_identity(
    subject: &X509Name<'_>,
    alternatives: Vec<&GeneralName<'_>>,
    usage: Usage,
    name: &HostName,
) -> Result<Vec<IpAddr>, String> {
    let user = message::node_user(name);
    let parts: Vec<_> = subject.iter_attributes().map(|part| (part.attr_type().clone(), part.as_str().ok())).collect();
    let wanted =
        [(OID_X509_ORGANIZATION_NAME, Some(message::NODES_GROUP)), (OID_X509_COMMON_NAME, Some(user.as_str()))];
    if parts.len() != wanted.len() || !wanted.iter().all(|part| parts.contains(part)) {
        return Err(format!("this key is approved only for O={}, CN={user}", message::NODES_GROUP));
    }
    if usage == Usage::Client && !alternatives.is_empty() {
        return Err("a client certificate has no alternative names".into());
    }
    let mut ips: Vec<IpAddr> = Vec::new();
    for alternative in alternatives {
        if *alternative == GeneralName::DNSName(name.as_str()) {
            continue;
        }
        let ip = address_of(alternative);
        let ip = ip.ok_or_else(|| format!("a serving certificate may name only {name} and the node's addresses"))?;
        if ips.iter().any(|other| other.is_ipv4() == ip.is_ipv4()) {
            return Err("a serving certificate names at most one address of each family".into());
        }
        ips.push(ip);
    }
    Ok(ips)
}

pub fn address_of(name: &GeneralName<'_>) -> Option<IpAddr> {
    let GeneralName::IPAddress(bytes) = *name else { return None };
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Hosts assert their own addresses, so nothing is signed that would let one pose as something else.
pub fn check_serving(
    name: &HostName,
    ips: &[IpAddr],
    reserved: &Reserved,
    nodes: &ByName<NodeFacts>,
) -> Result<(), String> {
    let text = name.as_str();
    let parent = text.split_once('.').map(|(_, parent)| format!("*.{parent}"));
    let listed = reserved.api_names.iter().any(|api| api.eq_ignore_ascii_case(text) || Some(api) == parent.as_ref());
    if listed || ["localhost", "kubernetes", "kubernetes.default"].contains(&text) {
        return Err(format!("{name} is a name of the API server"));
    }
    if text.split('.').skip(2).any(|part| part == "svc") {
        return Err(format!("{name} is the name of a Service"));
    }
    let other_node = |is: &dyn Fn(&str) -> bool| {
        nodes.iter().find(|(other, node)| *other != text && node.addresses.iter().any(|address| is(address)))
    };
    if let Some((other, _)) = other_node(&|address| address.eq_ignore_ascii_case(text)) {
        return Err(format!("{name} is a name of the Node {other}"));
    }
    for ip in ips {
        let within = |ranges: &[IpNet]| ranges.iter().copied().find(|range| range.contains(ip));
        if reserved.api_addresses.contains(ip) {
            return Err(format!("{ip} is an address of the API server"));
        } else if !billet_api::ip::is_routable(*ip) {
            return Err(format!("{ip} cannot be a node's address"));
        } else if let Some(range) = within(&reserved.service_ranges) {
            return Err(format!("{ip} is in the service range {range}"));
        } else if let Some(range) = within(&reserved.other_ranges) {
            return Err(format!("{ip} is in the reserved range {range}"));
        } else if let Some((other, _)) = other_node(&|address| address.parse() == Ok(*ip)) {
            return Err(format!("{ip} is an address of the Node {other}; delete that Node if it is gone"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use billet_wire::Request;
    use rcgen::{CertificateParams, DnType, KeyPair, SanType};

    use super::*;

    fn name(text: &str) -> HostName {
        text.parse().unwrap()
    }

    fn params(edit: impl FnOnce(&mut CertificateParams)) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.distinguished_name.push(DnType::CommonName, "system:node:a");
        edit(&mut params);
        params
    }

    fn csr(edit: impl FnOnce(&mut CertificateParams)) -> String {
        params(edit).serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap()
    }

    fn ip(text: &str) -> SanType {
        SanType::IpAddress(text.parse().unwrap())
    }

    #[test]
    fn a_renewal_comes_up_to_a_fifth_early_and_never_late() {
        const HOUR: u64 = 3600;
        for (usage, hours, latest) in [(Usage::Client, 72, 12), (Usage::Serving, 8760, 360), (Usage::Serving, 10, 5)] {
            let waits = [0, 255].map(|chance| renewal(usage, 7, 7 + hours * HOUR, chance) - 7);
            assert_eq!(waits, [latest * HOUR, latest * HOUR / 5 * 4]);
        }
    }

    #[test]
    fn the_agents_own_requests_pass() {
        let ips = ["192.0.2.5".parse().unwrap(), "2001:db8::5".parse().unwrap()];
        assert_eq!(
            check_request(&Request::client(&name("a")).unwrap().message.csr, Usage::Client, &name("a")),
            Ok(vec![])
        );
        let serving = Request::serving(&name("a"), &ips).unwrap().message.csr;
        assert_eq!(check_request(&serving, Usage::Serving, &name("a")), Ok(ips.into()));
    }

    #[test]
    fn a_request_for_anything_more_is_refused() {
        let dns = |text: &str| SanType::DnsName(text.try_into().unwrap());
        for (usage, pem, cause) in [
            (Usage::Client, csr(|p| p.distinguished_name.push(DnType::CommonName, "system:node:b")), "approved only"),
            (
                Usage::Client,
                csr(|p| p.distinguished_name.push(DnType::OrganizationName, "system:masters")),
                "approved only",
            ),
            (
                Usage::Client,
                csr(|p| p.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 10]), "x")),
                "approved only",
            ),
            (Usage::Client, csr(|p| p.subject_alt_names = vec![dns("a")]), "no alternative names"),
            (Usage::Client, csr(|p| p.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign]), "the extension"),
            (Usage::Serving, csr(|p| p.subject_alt_names = vec![dns("kubernetes")]), "may name only a"),
            (Usage::Serving, csr(|p| p.subject_alt_names = vec![ip("192.0.2.5"), ip("192.0.2.6")]), "at most one"),
            (Usage::Client, csr(|_| ()).repeat(2), "not one PKCS"),
            (Usage::Client, String::new(), "not one PKCS"),
        ] {
            let error = check_request(&pem, usage, &name("a")).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_certificate_with_an_unchecked_address_is_withheld() {
        let signed = params(|p| p.subject_alt_names = vec![ip("192.0.2.5")]).self_signed(&KeyPair::generate().unwrap());
        let check = |ip: &str| {
            check_issued(&signed.as_ref().unwrap().pem(), Usage::Serving, &name("a"), &[ip.parse().unwrap()])
        };
        assert!(check("192.0.2.5").is_ok_and(|(from, until)| from < until));
        assert!(check("192.0.2.6").is_err());
    }

    #[test]
    fn a_host_cannot_pose_as_the_api_server_a_service_or_another_node() {
        let reserved = Reserved {
            api_addresses: vec!["192.0.2.1".parse().unwrap()],
            api_names: vec!["api.example".into(), "*.cp.example".into()],
            service_ranges: vec!["10.96.0.0/12".parse().unwrap()],
            other_ranges: vec!["198.51.100.0/24".parse().unwrap()],
        };
        let node = |addresses: &[&str]| NodeFacts {
            addresses: addresses.iter().map(|a| (*a).into()).collect(),
            ..Default::default()
        };
        let nodes =
            [("a".into(), node(&["192.0.2.5", "a"])), ("b".into(), node(&["2001:DB8:0::b", "b.example"]))].into();
        let check = |host: &str, ip: &str| check_serving(&name(host), &[ip.parse().unwrap()], &reserved, &nodes);
        assert_eq!(check("a", "192.0.2.5"), Ok(()));
        for (host, ip, cause) in [
            ("a", "192.0.2.1", "an address of the API server"),
            ("a", "::ffff:192.0.2.1", "cannot be a node's address"),
            ("a", "127.0.0.1", "cannot be a node's address"),
            ("a", "10.96.0.1", "in the service range"),
            ("a", "198.51.100.7", "in the reserved range"),
            ("a", "2001:db8::b", "an address of the Node b"),
            ("b.example", "192.0.2.9", "a name of the Node b"),
            ("kubernetes", "192.0.2.9", "a name of the API server"),
            ("api.example", "192.0.2.9", "a name of the API server"),
            ("one.cp.example", "192.0.2.9", "a name of the API server"),
            ("kubernetes.default.svc.cluster.local", "192.0.2.9", "the name of a Service"),
        ] {
            assert!(check(host, ip).unwrap_err().contains(cause), "{host} {ip}");
        }
    }
}
