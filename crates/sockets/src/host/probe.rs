//! Whether this process can use any device, and telling the user once if it cannot.

use shunt_netlink::{Link, Netlink};
use shunt_ring::Backend;
use shunt_settings::{Adopt, DeviceChoice, Settings};
use shunt_stats::Reason;
use shunt_sys::Clock;

use crate::{Host, SECOND};

/// An interface may appear after the program has started.
const FAILURE_LIFETIME: u64 = SECOND;

const NO_CARD: &str = "no interface has an RDMA card";

#[derive(Default)]
pub(crate) struct DeviceProbe {
    /// The interfaces worth trying, and when they were looked for.
    pub(super) found: Option<(Result<Vec<Link>, Reason>, u64)>,
    pub(super) problem: String,
    announced: bool,
}

impl Host {
    /// Looks for devices if that has not been done, and says so if there is none. Returns whether
    /// such a warning has ever been given.
    pub fn probe_devices(&self) -> bool {
        let state = self.state.lock();
        if state.device_probe.found.is_some() || self.settings().adopt == Adopt::Never {
            return state.device_probe.announced;
        }
        drop(state);
        let _ = self.usable_links();
        self.state.lock().device_probe.announced
    }

    /// Whether it has a device and the capabilities to use it, and has not stopped.
    pub fn could_accelerate(&self) -> bool {
        !self.has_stopped() && self.usable_links().is_ok()
    }

    /// Whether shared memory could carry its connections to peers on this host.
    pub fn could_meet_peers(&self) -> bool {
        !self.has_stopped() && self.settings().local && self.settings().adopt != Adopt::Never
    }

    /// Another process has already said that there is no device.
    pub fn stay_quiet_about_devices(&self) {
        self.state.lock().device_probe.announced = true;
    }

    /// Opens a device just to see that one opens. If none does, says why and returns false.
    pub fn prove_device(&self) -> bool {
        let _raised = self.raise();
        let problem = match self.find_links() {
            Ok(links) => {
                let failure = |link| Some(Backend::open(link, self.settings()).err()?.to_string());
                let Some(failures) = links.iter().map(failure).collect::<Option<Vec<_>>>() else {
                    return true;
                };
                failures.join("; ")
            }
            Err((_, problem)) => problem,
        };
        tracing::error!("not starting, because SHUNT_STRICT is set: {problem}");
        false
    }

    /// The interfaces on which a device is worth trying.
    pub(crate) fn usable_links(&self) -> Result<Vec<Link>, Reason> {
        let now = Clock::exact();
        if let Some((found, at)) = &self.state.lock().device_probe.found
            && (found.is_ok() || now.saturating_sub(*at) < FAILURE_LIFETIME)
        {
            return found.clone();
        }
        let found = self.find_links().map_err(|(reason, problem)| {
            // A user who has asked for no device may want only the peers on this host.
            let Settings { local, interfaces, device, .. } = self.settings();
            let is_unasked = *local && interfaces.is_empty() && *device == DeviceChoice::Auto;
            if is_unasked && problem.starts_with(NO_CARD) {
                self.set_status(&problem);
                self.state.lock().device_probe.problem = problem;
            } else {
                self.report(problem);
            }
            reason
        });
        self.state.lock().device_probe.found = Some((found.clone(), now));
        found
    }

    /// Records why traffic stays on the kernel. Only the first such problem is printed.
    pub fn report(&self, problem: String) {
        self.set_status(&problem);
        let device_probe = &mut self.state.lock().device_probe;
        if !std::mem::replace(&mut device_probe.announced, true) {
            tracing::warn!("running on the kernel: {problem}");
        }
        device_probe.problem = problem;
    }

    pub(crate) fn report_success(&self) {
        self.set_status("");
        self.state.lock().device_probe.problem.clear();
    }

    /// Whether it adopts nothing more.
    pub fn has_stopped(&self) -> bool {
        self.stopped().is_some()
    }

    fn find_links(&self) -> Result<Vec<Link>, (Reason, String)> {
        let settings = self.settings();
        let no_device = |problem| (Reason::NoDevice, problem);
        let mut links = Netlink::open().and_then(|mut it| it.links()).map_err(|error| {
            let advice = "allow AF_NETLINK sockets";
            no_device(format!("cannot list the network interfaces ({error}); {advice}"))
        })?;
        if !settings.interfaces.is_empty() {
            links.retain(|link| settings.interfaces.contains(&link.name));
        }
        let (usable, unusable): (Vec<_>, Vec<_>) =
            links.into_iter().partition(|link| is_usable(link, settings));
        if usable.is_empty() {
            return Err(no_device(explain_absence(&unusable, settings)));
        }
        self.privileges.check().map(|()| usable)
    }
}

fn is_usable(link: &Link, settings: &Settings) -> bool {
    // Naming an interface does not give it a card.
    let needs_card = matches!(settings.device, DeviceChoice::Mlx5 | DeviceChoice::Verbs);
    Backend::eligible(link, settings) && (!needs_card || Backend::has_card(link))
}

fn explain_absence(unusable: &[Link], settings: &Settings) -> String {
    let device = settings.device;
    if settings.interfaces.is_empty() {
        let lack = match device {
            DeviceChoice::Auto | DeviceChoice::Mlx5 | DeviceChoice::Verbs => NO_CARD.into(),
            _ => format!("the {device} device needs an interface"),
        };
        return format!("{lack}; name the one to accelerate with --interface or SHUNT_INTERFACES");
    }
    match unusable.iter().find_map(|link| Backend::open(link, settings).err()) {
        Some(error) => format!("cannot use device {device} on {error}"),
        None => format!(
            "there is no interface {}; `ip link` lists the names for SHUNT_INTERFACES",
            settings.interfaces.join(" or ")
        ),
    }
}
