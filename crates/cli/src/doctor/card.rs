//! A card's self-test: a ping from a port to itself, which stays inside the card.

use std::time::Duration;

use shunt_rdma::ping::{self, Operation, Plan, Side};
use shunt_rdma::{Api, Selection};
use shunt_verbs::Port;

use super::findings::Findings;
use super::findings::Level::Warning;

pub(super) fn self_test(Port { device, number, .. }: &Port, findings: &mut Findings) {
    let selection =
        Selection { device: Some(device.clone()), port: Some(*number), ..Selection::default() };
    let side =
        Side { selection, api: Api::Verbs, next_hop: None, timeout: Duration::from_secs(10) };
    let plan = Plan { operations: Operation::ALL.to_vec(), size: 2048, count: 8, batch: 4 };
    match ping::loopback(&side, &plan) {
        Ok(_) => findings.ok("self_test", format!("{device} port {number} passed a loopback ping")),
        // Only a warning, since raw packets work on a card that has RoCE turned off.
        Err(error) => findings.add(
            Warning,
            "self_test",
            format!("{device} port {number} failed a loopback ping: {error}"),
            format!(
                "see `rdma link` and dmesg, then `shunt rdma ping --loopback --device {device}`"
            ),
        ),
    }
}
