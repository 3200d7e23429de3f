//! kube-runtime's way to the apiserver, over the proxy's own connections and credentials.

use std::sync::Arc;

use kube_client::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube_runtime::watcher::Error::{self, InitialListFailed, WatchError, WatchStartFailed};

use super::{FeedConnection, JSON, Upstream, UpstreamRequest};
use crate::request::{Format, Offer, Query, Resource, View};

pub fn api_resource(resource: &Resource) -> ApiResource {
    let kind = GroupVersionKind::gvk(resource.group(), resource.version(), resource.plural());
    ApiResource::from_gvk_with_plural(&kind, resource.plural())
}

impl Upstream {
    /// For lists and watches of all namespaces. It sends nothing else.
    pub fn kube_api(
        self: &Arc<Self>,
        resource: &Resource,
        is_metadata_only: bool,
    ) -> Api<DynamicObject> {
        let upstream = self.clone();
        let send = move |request: http::Request<kube_client::client::Body>| {
            let is_watch = Query::new(request.uri().query().unwrap_or("")).is_true("watch");
            let offer = Offer::new(Format::Json, View::of(is_metadata_only, !is_watch));
            let outgoing = UpstreamRequest::get(request.uri().to_string());
            let outgoing = outgoing.accept(&format!("{},{JSON}", offer.header()));
            let upstream = upstream.clone();
            async move {
                let connection = FeedConnection::default();
                let open_feed = |outgoing| upstream.open_feed(outgoing, &connection);
                match is_watch {
                    true => upstream.unless_refused(outgoing, open_feed).await,
                    false => upstream.open_own(outgoing).await,
                }
            }
        };
        let client = kube_client::Client::new(tower::service_fn(send), "");
        Api::all_with(client, &api_resource(resource))
    }
}

/// The HTTP status with which the apiserver refused a watcher, if it did.
pub fn refusal_code(error: &Error) -> Option<u16> {
    use kube_client::Error::Api;
    match error {
        InitialListFailed(Api(it)) | WatchStartFailed(Api(it)) | WatchError(it) => Some(it.code),
        _ => None,
    }
}
