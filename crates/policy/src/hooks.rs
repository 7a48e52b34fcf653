//! The BPF programs on netfilter's hooks (`linux/netfilter/nfnetlink_hook.h`). Only this listing
//! tells which namespace such a program is in.

use shunt_netlink::message::{self, NLM_F_DUMP, NetfilterHeader, Request};
use shunt_netlink::socket::Socket;
use shunt_sys::Errno;

use crate::rules::{Check, Family, Field, Hook, Test};

const NFNL_MSG_HOOK_GET: u16 = 0x0c00;
const NFNLA_HOOK_HOOKNUM: u16 = 1;
const NFNLA_HOOK_CHAIN_INFO: u16 = 6;
const NFNLA_HOOK_INFO_DESC: u16 = 1;
const NFNLA_HOOK_INFO_TYPE: u16 = 2;
const NFNLA_HOOK_BPF_ID: u16 = 1;
const NFNL_HOOK_TYPE_BPF: u32 = 2;

#[derive(Default)]
pub(crate) struct Hooks {
    /// Each request to a subsystem that the kernel lacks runs `modprobe`, so it is made only once.
    is_unsupported: bool,
}

impl Hooks {
    pub(crate) fn checks(&mut self, netfilter: &mut Socket) -> Vec<Check> {
        let mut checks = Vec::new();
        for family in [Family::Ipv4, Family::Ipv6] {
            for (number, hook) in (0..5).filter_map(|n| Some((n, Hook::new(family, n)?))) {
                if self.is_unsupported {
                    return checks;
                }
                let header = NetfilterHeader::new(family as u8);
                let mut request = Request::new(NFNL_MSG_HOOK_GET, NLM_F_DUMP, header);
                let ids =
                    netfilter.dump(request.put(NFNLA_HOOK_HOOKNUM, number.to_be_bytes()), program);
                self.is_unsupported = ids == Err(Errno::INVAL);
                checks.extend(ids.into_iter().flatten().map(|id| Check {
                    test: Test::equals(Field::Family, &[family as u8]),
                    ..Check::always(hook.direction(), format!("netfilter program id {id}"))
                }));
            }
        }
        checks
    }
}

/// The ID of a hook's function, if that is a BPF program.
fn program(body: &[u8]) -> Option<u32> {
    let info = message::split::<NetfilterHeader>(body)?.1.nested(NFNLA_HOOK_CHAIN_INFO);
    let id = info.nested(NFNLA_HOOK_INFO_DESC).big_endian(NFNLA_HOOK_BPF_ID);
    id.filter(|_| info.big_endian(NFNLA_HOOK_INFO_TYPE) == Some(NFNL_HOOK_TYPE_BPF))
}

/// Not every kernel can list its hooks, so this test writes the messages itself.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_told_from_a_chain() {
        let listed = |kind: u32| {
            let mut hook = Request::new(NFNL_MSG_HOOK_GET, 0, NetfilterHeader::default());
            hook.nest(NFNLA_HOOK_CHAIN_INFO, |info| {
                info.put(NFNLA_HOOK_INFO_TYPE, kind.to_be_bytes())
                    .nest(NFNLA_HOOK_INFO_DESC, |desc| desc.put(1, 77u32.to_be_bytes()))
            });
            program(message::messages(hook.seal(0)).next().unwrap().1)
        };
        assert_eq!([listed(NFNL_HOOK_TYPE_BPF), listed(1)], [Some(77), None]);
    }
}
