//! One real pod for each workload, as kube-apiserver writes it in each form.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use itertools::Itertools;
use kubeveil_cache::wire::Encoding;
use prost::Message;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    manifest,
    workload::{WORKLOADS, Workload},
};
use crate::{
    check::protobuf_items,
    client::{Protocol, succeeded},
    dataset::Loader,
};

/// The manager of a pod's spec. Each form of a pod has this text once.
pub const CONTROLLER: &str = "kube-controller-manager";
const CREATED_AT_ONCE: usize = 16;

/// A representation of a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Json,
    Protobuf,
    /// With `includeObject=Object`.
    Table,
    JsonMetadata,
    ProtobufMetadata,
}

impl Form {
    pub const ALL: [Self; 5] = [
        Self::Json,
        Self::Protobuf,
        Self::Table,
        Self::JsonMetadata,
        Self::ProtobufMetadata,
    ];

    pub fn encoding(self) -> Encoding {
        match self {
            Self::Protobuf | Self::ProtobufMetadata => Encoding::Protobuf,
            _ => Encoding::Json,
        }
    }

    /// The `apiVersion` and `kind` of a list.
    pub fn list_type(self) -> (&'static str, &'static str) {
        match self {
            Self::Json | Self::Protobuf => ("v1", "PodList"),
            Self::Table => ("meta.k8s.io/v1", "Table"),
            _ => ("meta.k8s.io/v1", "PartialObjectMetadataList"),
        }
    }

    /// The media type of a list.
    pub fn media_type(self) -> String {
        let plain = self.encoding().media_type();
        match self.list_type() {
            ("v1", _) => plain.to_owned(),
            (_, kind) => format!("{plain};as={kind};v=v1;g=meta.k8s.io"),
        }
    }
}

/// It is a protobuf message so that it can be handed to another process.
#[derive(Message)]
pub struct Samples {
    /// The items of a list in each of [`Form::ALL`], one list after the other.
    #[prost(bytes = "bytes", repeated, tag = "1")]
    items: Vec<Bytes>,
    /// The `columnDefinitions` of a Table.
    #[prost(string, tag = "2")]
    pub columns: String,
    /// When they were made, in Unix seconds.
    #[prost(int64, tag = "3")]
    pub time: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonList<'a> {
    #[serde(borrow, alias = "rows")]
    items: Vec<&'a RawValue>,
    column_definitions: Option<&'a RawValue>,
}

impl Samples {
    /// The cluster must have no pods yet.
    pub async fn create(loader: Loader<'_>) -> Result<Self> {
        let workloads = Workload::all();
        let namespaces = workloads.iter().map(|it| it.namespace.clone());
        loader.namespaces(&namespaces.dedup().collect_vec()).await?;
        let bar = loader
            .progress
            .count("creating a pod for each workload", WORKLOADS);
        let admin = loader
            .admin
            .with_protocol(Protocol::Http2)
            .connect()
            .await?;
        let create = async |workload: &Workload| {
            let (pod, status) = manifest::pod_and_status(workload);
            let pods = format!("/api/v1/namespaces/{}/pods", workload.namespace);
            let name = pod["metadata"]["name"].as_str().context("no name")?;
            for (method, path, body) in [
                (
                    Method::POST,
                    format!("{pods}?fieldManager={CONTROLLER}"),
                    &pod,
                ),
                (
                    Method::PATCH,
                    format!("{pods}/{name}/status?fieldManager=kubelet"),
                    &status,
                ),
            ] {
                let mut admin = admin.share()?;
                succeeded(
                    &path,
                    admin
                        .exchange(method, &path, Encoding::Protobuf, Some(body))
                        .await?,
                )?;
            }
            bar.inc(1);
            anyhow::Ok(())
        };
        let created = stream::iter(&workloads)
            .map(create)
            .buffer_unordered(CREATED_AT_ONCE);
        created.try_collect::<()>().await?;

        let mut samples = Self {
            time: jiff::Timestamp::now().as_second(),
            ..Self::default()
        };
        for form in Form::ALL {
            let mut admin = loader
                .admin
                .with_accept(&form.media_type())?
                .connect()
                .await?;
            let reply = admin
                .fetch("/api/v1/pods?includeObject=Object", form.encoding())
                .await?;
            let items = match form.encoding() {
                Encoding::Protobuf => protobuf_items(reply.body())?,
                Encoding::Json => {
                    let list: JsonList = serde_json::from_slice(reply.body())?;
                    samples
                        .columns
                        .extend(list.column_definitions.map(RawValue::get));
                    list.items
                        .iter()
                        .map(|it| reply.body().slice_ref(it.get().as_bytes()))
                        .collect()
                }
            };
            ensure!(items.len() == WORKLOADS, "{} pods in {form:?}", items.len());
            samples.items.extend(items);
        }
        Ok(samples)
    }

    pub(super) fn item(&self, form: Form, workload: usize) -> &[u8] {
        &self.items[form as usize * WORKLOADS + workload]
    }
}
