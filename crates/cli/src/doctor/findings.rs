//! What the checks find, and how it is printed.

use serde_json::json;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    Ok,
    /// Worth knowing, and no obstacle.
    Note,
    /// Some traffic stays on the kernel.
    Warning,
    /// Nothing is accelerated until it is fixed.
    Problem,
}

impl Level {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Problem => "problem",
        }
    }
}

struct Finding {
    level: Level,
    /// A name that scripts can rely on.
    check: &'static str,
    message: String,
    fix: Option<String>,
}

#[derive(Default)]
pub(super) struct Findings(Vec<Finding>);

impl Findings {
    pub(super) fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.0.push(Finding { level: Level::Ok, check, message: message.into(), fix: None });
    }

    pub(super) fn add(
        &mut self,
        level: Level,
        check: &'static str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.0.push(Finding { level, check, message: message.into(), fix: Some(fix.into()) });
    }

    pub(super) fn problems(&self) -> usize {
        self.0.iter().filter(|finding| finding.level == Level::Problem).count()
    }

    pub(super) fn as_text(&self) -> String {
        let lines = self.0.iter().map(|Finding { level, message, fix, .. }| {
            let fix = fix.as_ref().map_or(String::new(), |fix| format!("{:9}fix: {fix}\n", ""));
            format!("{:9}{}\n{fix}", level.name(), message.replace(char::is_control, "?"))
        });
        lines.collect()
    }

    pub(super) fn as_json(&self) -> String {
        let findings = self.0.iter().map(|Finding { level, check, message, fix }| {
            json!({ "level": level.name(), "check": check, "message": message, "fix": fix })
        });
        format!("{}\n", json!({ "findings": findings.collect::<Vec<_>>() }))
    }
}
