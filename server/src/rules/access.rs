//! Who may give which command, and to which machine it goes.

use billet_api::identity::statement::Statement;
use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::ops::{Call, Right};

use crate::crds::objects::{ByName, Host, Report};
use crate::crds::ticket::{LIFETIME, Rescuer, Ticket};

/// Returns the operator's name. `ticket` must be of the kind that the call's command needs.
pub fn by_ticket(call: &Call, caller: PublicKey, ticket: Option<&Ticket>, now: u64) -> Result<String, String> {
    match ticket.filter(|ticket| (ticket.key, &ticket.host, &ticket.command) == (caller, &call.host, &call.command)) {
        None => Err("the cluster has not allowed this command; is this its server?".into()),
        Some(ticket) if now.abs_diff(ticket.created) > LIFETIME => Err(format!(
            "the ticket for this command is not of the last {LIFETIME} s; do the server's and the cluster's clocks agree?"
        )),
        Some(ticket) => Ok(ticket.user.clone()),
    }
}

pub fn by_rescue_key(call: &Call, caller: PublicKey, rescuers: &[Rescuer]) -> Result<String, String> {
    match rescuers.iter().find(|rescuer| rescuer.key == caller) {
        None => Err("the server knows no such rescue key".into()),
        Some(rescuer) if rescuer.read_only && call.command.right() != Right::Read => {
            Err("this rescue key may only read".into())
        }
        Some(rescuer) => Ok(format!("{} (by rescue key)", rescuer.name)),
    }
}

/// The machine with this fingerprint or approved name; or else the only one that proposes the name.
pub fn addressee<'a>(
    word: &str,
    hosts: &'a ByName<Host>,
    reports: &'a ByName<Option<Report>>,
) -> Result<&'a Statement, String> {
    let approved = || hosts.values().flatten().map(|host| &host.statement);
    let announced = || reports.values().flatten().map(|report| &report.statement);
    let found: Vec<&Statement> = match (hosts.get(word), word.parse::<Fingerprint>()) {
        (Some(Ok(host)), _) => vec![&host.statement],
        (Some(Err(_)), _) => {
            return Err(format!("the Host {word} has no signed statement; give its machine's fingerprint"));
        }
        (_, Ok(wanted)) => approved().chain(announced()).filter(|one| one.fingerprint == wanted).take(1).collect(),
        _ => {
            announced().filter(|one| one.name.as_str() == word && approved().all(|host| host.key != one.key)).collect()
        }
    };
    match found[..] {
        [one] => Ok(one),
        [] => Err(format!("there is no host named {word:?}; `billet host list` shows those that there are")),
        _ => Err(format!("{} machines claim the name {word}; give a fingerprint in its place", found.len())),
    }
}

#[cfg(test)]
mod tests {
    use billet_api::identity::SecretKey;
    use billet_api::ops::HostCommand;

    use super::*;
    use crate::rules::statement;

    fn key(n: u8) -> PublicKey {
        SecretKey::for_operator(&[n; 32]).public()
    }

    fn call(host: &str, command: HostCommand) -> Call {
        Call { host: host.into(), command, ticket: None }
    }

    #[test]
    fn a_ticket_is_for_one_key_one_host_one_command_and_a_short_time() {
        let ticket =
            Ticket { host: "a".into(), command: HostCommand::Reboot, key: key(1), user: "u".into(), created: 1000 };
        for (call, caller, now, allowed) in [
            (call("a", HostCommand::Reboot), key(1), 1010, true),
            (call("a", HostCommand::Reboot), key(2), 1010, false),
            (call("b", HostCommand::Reboot), key(1), 1010, false),
            (call("a", HostCommand::Poweroff), key(1), 1010, false),
            (call("a", HostCommand::Reboot), key(1), 1301, false),
        ] {
            assert_eq!(by_ticket(&call, caller, Some(&ticket), now).is_ok(), allowed, "{call:?} at {now}");
        }
    }

    #[test]
    fn a_rescue_key_for_reading_changes_nothing() {
        let all = [(1, true), (2, false)].map(|(n, read_only)| Rescuer { name: "r".into(), key: key(n), read_only });
        let may =
            |command: HostCommand| [1, 2, 3].map(|n| by_rescue_key(&call("a", command.clone()), key(n), &all).is_ok());
        assert_eq!([may(HostCommand::Status), may(HostCommand::Reboot)], [[true, true, false], [false, true, false]]);
    }

    #[test]
    fn a_stranger_cannot_draw_an_approved_hosts_commands_by_proposing_its_name() {
        let all = [(1, "a"), (2, "a"), (3, "b"), (4, "b"), (5, "c")].map(|(n, name)| statement(n, name));
        let report = |statement: &Statement| {
            (statement.fingerprint.label(), Some(Report::new(statement.clone(), [0; 4].into(), 0)))
        };
        let (hosts, reports) = ([("a".into(), Ok(all[0].clone().into()))].into(), all.iter().map(report).collect());
        let find = |word: &str| addressee(word, &hosts, &reports).ok();
        assert_eq!(["a", "b", "c", "d"].map(find), [Some(&all[0]), None, Some(&all[4]), None]);
        assert_eq!(find(&all[3].fingerprint.to_string()), Some(&all[3]));
    }
}
