//! Why a socket is on the kernel.

macro_rules! reasons {
    ($($variant:ident = $name:literal, $sentence:literal;)*) => {
        /// Why a socket is on the kernel. Files hold the number, so new reasons go at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $sentence] $variant,)*
        }

        impl Reason {
            /// Every reason, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A name that scripts can rely on.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The explanation for people.
            pub const fn sentence(self) -> &'static str {
                match self {
                    $(Self::$variant => $sentence,)*
                }
            }
        }
    };
}

reasons! {
    NotConnected = "not_connected", "It is not connected or bound yet.";
    Listening = "listening", "It listens; the kernel accepts, and Shunt adopts the connections.";
    WarmingUp = "warming_up", "It has carried too few messages; SHUNT_ADOPT=always adopts at once.";
    NoDevice = "no_device", "No device could be opened; the process's status says why.";
    Interface = "interface", "Its traffic uses an interface that Shunt was not given.";
    Loopback = "loopback", "Its peer is on this host.";
    Rule = "rule", "A rule or SHUNT_ADOPT=never leaves it to the kernel.";
    NoPrivilege = "no_privilege", "The process lacks a capability; `shunt doctor` names it.";
    DroppedPrivileges = "dropped_privileges", "The process gave up root; set SHUNT_KEEP_CAPABILITIES=1.";
    Nat = "nat", "The kernel translates its addresses.";
    Closing = "closing", "The connection is ending, which is the kernel's job.";
}
