//! Who a caller is, and how that is known.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::service_accounts::SignedToken;
use super::token::Claims;
use super::{Fingerprint, fingerprint};

pub const AUTHENTICATED: &str = "system:authenticated";
pub const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UserInfo {
    pub username: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    pub groups: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub extra: BTreeMap<String, Vec<String>>,
}

pub(super) enum Verification {
    /// Its connection's certificate, which the proxy has verified.
    Certificate,
    /// A ServiceAccount token, which one of the cluster's keys has signed.
    Signature(Box<SignedToken>),
    /// A SelfSubjectReview.
    Review,
}

pub struct Identity {
    pub user: UserInfo,
    pub(super) verification: Verification,
    /// Stands for the user's name. Limits and reports count by it.
    pub account: Fingerprint,
    /// Stands for all that RBAC goes by, which is the name and the groups.
    pub(super) subject: Fingerprint,
}

pub fn service_account_name(namespace: &str, name: &str) -> String {
    format!("system:serviceaccount:{namespace}:{name}")
}

impl Identity {
    pub(super) fn new(user: UserInfo, verification: Verification) -> Self {
        let name = user.username.as_bytes();
        let mut groups: Vec<_> = user.groups.iter().map(String::as_bytes).collect();
        groups.sort_unstable();
        Self {
            account: fingerprint([b"user", name]),
            subject: fingerprint([b"subject", name].into_iter().chain(groups)),
            user,
            verification,
        }
    }

    /// Whether RBAC takes `other` for the same, and nothing before RBAC tells them apart.
    /// OpenShift limits a token by its scopes, in an authorizer that no rules review shows.
    pub(super) fn is_confirmed_by(&self, other: &Self) -> bool {
        let scopes = other.user.extra.get("scopes.authorization.openshift.io");
        (self.subject, &self.user.uid) == (other.subject, &other.user.uid) && scopes.is_none()
    }
}

impl UserInfo {
    /// Whom the apiserver sees in a ServiceAccount token.
    pub(super) fn of(claims: &Claims) -> Self {
        let (bound, mut extra) = (&claims.bound, BTreeMap::new());
        for (kind, object) in [("pod", &bound.pod), ("node", &bound.node)] {
            let parts = (object.iter()).flat_map(|it| [("name", &it.name), ("uid", &it.uid)]);
            for (part, value) in parts.filter(|(_, value)| !value.is_empty()) {
                let key = format!("authentication.kubernetes.io/{kind}-{part}");
                extra.insert(key, vec![value.clone()]);
            }
        }
        let id = claims.jti.as_ref().map(|it| vec![format!("JTI={it}")]);
        extra.extend(id.map(|it| (CREDENTIAL_ID.to_owned(), it)));
        Self {
            uid: bound.serviceaccount.uid.clone(),
            extra,
            ..Self::of_service_account(&bound.namespace, &bound.serviceaccount.name)
        }
    }

    pub(super) fn of_service_account(namespace: &str, name: &str) -> Self {
        let in_namespace = format!("system:serviceaccounts:{namespace}");
        let groups = ["system:serviceaccounts", &in_namespace, AUTHENTICATED];
        Self {
            username: service_account_name(namespace, name),
            groups: groups.map(String::from).into(),
            ..Self::default()
        }
    }
}
