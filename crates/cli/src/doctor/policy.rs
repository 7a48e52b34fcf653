//! The host's rules that could keep a long flow on the kernel.

use shunt_netlink::{Link, LinkKind, Netlink};
use shunt_policy::{Direction, Judge, Objection, ObjectionKind, Reader};
use shunt_settings::Settings;

use super::findings::Findings;
use super::findings::Level::{Note, Warning};

pub(super) fn check(settings: &Settings, findings: &mut Findings) {
    let objections = match survey(settings) {
        Ok(objections) => objections,
        Err(message) => return findings.add(Note, "firewall_unread", message, "sudo shunt doctor"),
    };
    if objections.is_empty() {
        findings.ok("firewall", "whatever the host's policy lets through can be accelerated");
    }
    const EXEMPT: &str =
        "accept the program's flows before that rule; SHUNT_SKIP_POLICY=1 skips it";
    for (direction, Objection { kind, rule }) in objections {
        let (level, check, effect, fix) = match (kind, direction) {
            (ObjectionKind::Translates, _) => (
                Warning,
                "nat",
                "translates addresses",
                "exempt the program's flows from NAT, or give its container the host's network",
            ),
            (ObjectionKind::Ipsec, _) => (
                Warning,
                "ipsec",
                "applies IPsec",
                "exempt the program's flows from it (`ip xfrm policy` lists the policies)",
            ),
            _ if settings.skip_policy => {
                let fix = "unset SHUNT_SKIP_POLICY to have it hold";
                findings.add(
                    Note,
                    "firewall_skipped",
                    format!("accelerated flows skip {rule}"),
                    fix,
                );
                continue;
            }
            (_, Direction::In) => {
                (Warning, "firewall_input", "must see each received packet", EXEMPT)
            }
            (_, Direction::Out) => (Note, "firewall_output", "must see each sent packet", EXEMPT),
        };
        let message = format!("{rule} {effect}, so the flows that reach it stay on the kernel");
        findings.add(level, check, message, fix);
    }
}

/// Each objection once, or why the policy cannot be read.
fn survey(settings: &Settings) -> Result<Vec<(Direction, Objection)>, String> {
    let unreadable = |error| format!("the firewall cannot be read: {error}");
    let named = settings.interfaces.clone();
    let is_used = move |link: &Link| match named[..] {
        [] => link.kind != LinkKind::Loopback,
        _ => named.contains(&link.name),
    };
    let policy = Reader::open(Box::new(is_used.clone())).map_err(unreadable)?.policy();
    if let Some(objection) = policy.unreadable() {
        return Err(objection.rule.clone());
    }
    let mut judge = Judge::open().map_err(unreadable)?;
    let mut netlink = Netlink::open().map_err(unreadable)?;
    let mut found: Vec<(Direction, Objection)> = Vec::new();
    for link in netlink.links().map_err(unreadable)?.into_iter().filter(is_used) {
        for address in netlink.addresses(link.index).unwrap_or_default() {
            for direction in [Direction::In, Direction::Out] {
                for objection in judge.survey(&policy, link.index, address, direction) {
                    if found.iter().all(|(_, other)| *other != objection) {
                        found.push((direction, objection));
                    }
                }
            }
        }
    }
    Ok(found)
}
