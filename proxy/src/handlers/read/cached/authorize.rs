//! Authorizing a read that the apiserver will not see.

use kubeveil_cache::selector::{NAME_FIELD, Selector};

use crate::base::cache_status::Bypass;
use crate::client::ClientError;
use crate::handlers::ApiError;
use crate::handlers::read::{Miss, Read};

/// Whether the caller is allowed only namespace by namespace. A denial is left to the apiserver,
/// which words and audits it.
pub(super) async fn authorize(read: &Read<'_>, selector: &Selector) -> Result<bool, Miss> {
    let request = read.request;
    if request.caller.is_anonymous() {
        return Err(Bypass::Unauthorized.into());
    }
    let name = selector.required_field(NAME_FIELD).unwrap_or("");
    // The apiserver takes as the name the first in sorted order, and only if it suits a path.
    let mut named = selector.fields.iter().filter(|term| term.key == NAME_FIELD);
    if request.info.name.is_empty()
        && (named.nth(1).is_some() || matches!(name, "." | "..") || name.contains(['/', '%']))
    {
        return Err(Bypass::Selector.into());
    }
    match read.is_allowed_in("", name).await {
        Ok(true) => return Ok(false),
        Ok(false) => {}
        Err(error @ ApiError::Client(ClientError::Unreachable(_))) => return Err(error.into()),
        Err(_) => return Err(Bypass::Unauthorized.into()),
    }
    let chosen = read.chosen_namespaces().ok_or(Bypass::Unauthorized)?;
    Box::pin(read.require_in_each(chosen, name)).await?;
    Ok(true)
}
