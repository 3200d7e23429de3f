//! Whether an authorizer before RBAC can deny what RBAC allows. Only a webhook can.
//!
//! A SelfSubjectRulesReview joins the errors of the authorizers in the order of the chain. Each
//! webhook gives one, and RBAC gives one for a binding to a role that does not exist.

use serde_json::Value;

const OF_WEBHOOK: &str = "webhook authorizer does not support user rule resolution";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
enum Mode {
    AlwaysAllow,
    AlwaysDeny,
    #[value(name = "ABAC")]
    Abac,
    Webhook,
    #[value(name = "RBAC")]
    Rbac,
    Node,
}

#[derive(Clone, Debug, clap::Args)]
pub struct AuthorizationArgs {
    /// The apiserver's whole chain of authorizers, in order. It stands in for the RoleBinding
    /// kubeveil-authorizer-order, and is ignored where the apiserver contradicts it
    #[arg(long, value_name = "MODE,...", value_delimiter = ',', action = clap::ArgAction::Set)]
    authorization_mode: Vec<Mode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Chain {
    NoWebhook,
    RbacFirst,
    WebhookFirst,
    /// There is a webhook, and RBAC gave no error to show its own place.
    Unordered,
    /// No API promises the form of those errors.
    Unknown,
}

impl AuthorizationArgs {
    pub(super) fn chain(&self) -> Option<Chain> {
        let modes = &self.authorization_mode;
        modes.first()?;
        Some(match modes.iter().position(|it| *it == Mode::Webhook) {
            None => Chain::NoWebhook,
            Some(webhook) if modes[..webhook].contains(&Mode::Rbac) => Chain::RbacFirst,
            Some(_) => Chain::WebhookFirst,
        })
    }
}

/// For each error in `text`, whether it is a webhook's. `None` if one is neither that nor RBAC's.
fn errors(text: &str) -> Option<Vec<bool>> {
    let list = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let (mut rest, mut errors) = (list.unwrap_or(text), Vec::new());
    while !rest.is_empty() {
        let of_webhook = rest.strip_prefix(OF_WEBHOOK);
        errors.push(of_webhook.is_some());
        let after = of_webhook.or_else(|| {
            let role = rest.strip_prefix("cluster").unwrap_or(rest);
            let name = role.strip_prefix("role.rbac.authorization.k8s.io \"")?;
            name.split_once('"')?.1.strip_prefix(" not found")
        })?;
        rest = after.strip_prefix(", ").unwrap_or(after);
    }
    Some(errors)
}

impl Chain {
    /// What the `status` of a rules review shows.
    pub fn of(status: &Value) -> Self {
        let errors = errors(status["evaluationError"].as_str().unwrap_or(""));
        match (status["incomplete"].as_bool(), errors.as_deref()) {
            (Some(false), Some(errors)) if !errors.contains(&true) => Self::NoWebhook,
            (Some(true), Some([false, later @ ..])) if later.contains(&true) => Self::RbacFirst,
            (Some(true), Some([true])) => Self::Unordered,
            (Some(true), Some([true, ..])) => Self::WebhookFirst,
            _ => Self::Unknown,
        }
    }

    /// The operator's statement can only put in order what the apiserver has shown. The second
    /// part says whether the apiserver contradicts it.
    pub fn with_statement(self, stated: Option<Self>) -> (Self, bool) {
        match (self, stated) {
            (Self::Unordered, Some(it @ (Self::RbacFirst | Self::WebhookFirst))) => (it, false),
            (Self::Unknown, _) | (_, None) => (self, false),
            (_, Some(stated)) => (self, stated != self),
        }
    }

    pub fn lets_rbac_decide(self) -> bool {
        matches!(self, Self::NoWebhook | Self::RbacFirst)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Chain::*;
    use super::*;

    #[test]
    fn only_a_known_form_shows_the_order() {
        for (incomplete, text, chain) in [
            (false, "", NoWebhook),
            (false, "M", NoWebhook),
            (true, "[M, W]", RbacFirst),
            (true, "[clusterM, M, W]", RbacFirst),
            (true, "[W, M]", WebhookFirst),
            (true, "W", Unordered),
            (true, "", Unknown),
            (true, "M", Unknown),
            (false, "W", Unknown),
            (true, "[another authorizer has failed, M, W]", Unknown),
        ] {
            let missing = r#"role.rbac.authorization.k8s.io "a, b" not found"#;
            let error = text.replace('M', missing).replace('W', OF_WEBHOOK);
            let status = json!({"incomplete": incomplete, "evaluationError": error});
            assert_eq!(Chain::of(&status), chain, "{text}");
        }
        assert_eq!(Chain::of(&Value::Null), Unknown);
    }

    #[test]
    fn a_statement_counts_only_where_the_apiserver_leaves_the_order_open() {
        use Mode::{Node, Rbac, Webhook};
        for (shown, modes, expected) in [
            (Unordered, &[Node, Rbac, Webhook][..], (RbacFirst, false)),
            (Unordered, &[Webhook, Rbac, Webhook], (WebhookFirst, false)),
            (Unordered, &[Node, Rbac], (Unordered, true)),
            (Unordered, &[], (Unordered, false)),
            (WebhookFirst, &[Rbac, Webhook], (WebhookFirst, true)),
            (NoWebhook, &[Webhook, Rbac], (NoWebhook, true)),
            (Unknown, &[Node, Rbac], (Unknown, false)),
        ] {
            let authorization_mode = modes.to_vec();
            let stated = AuthorizationArgs { authorization_mode }.chain();
            assert_eq!(shown.with_statement(stated), expected, "{modes:?}");
        }
    }
}
