//! What to ask the apiserver for, so that its reply can be filtered into what the client wants.

use kubeveil_filters::Plan;

use super::{RenderError, Result};
use crate::request::{Accept, Format, Offer, Query, RequestInfo, ShardSelector, Verb, View};

/// How much of its object a row of a Table carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowObject {
    None,
    Metadata,
    Whole,
}

impl RowObject {
    /// `None` if `includeObject` is invalid.
    pub fn of(query: &Query) -> Option<Self> {
        match &*query.text("includeObject") {
            "None" => Some(Self::None),
            "" | "Metadata" => Some(Self::Metadata),
            "Object" => Some(Self::Whole),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Negotiated {
    pub shard: Option<ShardSelector>,
    pub drops_managed_fields: bool,
    pub accept: String,
    /// Whether whole objects are asked for, though the client wants metadata.
    pub cuts_to_metadata: bool,
    /// Whether the apiserver is asked for metadata alone.
    pub is_metadata_only: bool,
    pub is_yaml: bool,
    pub is_pretty: bool,
    /// What the client wants in rows, and what the filter needs there if it wants a Table.
    pub row_object: RowObject,
    needed_row_object: Option<RowObject>,
}

impl Negotiated {
    pub fn new(info: &RequestInfo, query: &Query, accept: &Accept, plan: &Plan) -> Result<Self> {
        let needs_whole = plan.needs_whole_object();
        let is_usable = |offer: &Offer| match offer.format {
            Format::Yaml => info.verb != Verb::Watch,
            Format::Json => true,
            Format::Protobuf => {
                let is_whole = offer.view == View::Whole || needs_whole;
                plan.works_in(offer.format.encoding())
                    && offer.view != View::Table
                    && (!is_whole || info.resource.is_built_in())
            }
        };
        let offers: Vec<_> = accept.understood().filter(is_usable).collect();
        let first = *offers.first().ok_or(RenderError::NotAcceptable)?;
        let cuts_to_metadata = first.is_metadata() && needs_whole;
        let upstream = offers.iter().filter_map(|offer| {
            let is_cut = offer.is_metadata() && needs_whole;
            let asked = Offer {
                format: offer.format.encoding().into(),
                view: if is_cut { View::Whole } else { offer.view },
                ..*offer
            };
            (is_cut == cuts_to_metadata).then(|| asked.header())
        });
        let (row_object, shard) = (RowObject::of(query), ShardSelector::of(info, query));
        let needed = |wanted: RowObject| match wanted {
            RowObject::None if !plan.has_derived_terms() && shard.is_none() => wanted,
            _ if needs_whole => RowObject::Whole,
            _ => wanted.max(RowObject::Metadata),
        };
        let wants_table = offers.iter().any(|offer| offer.view == View::Table);
        Ok(Self {
            accept: upstream.collect::<Vec<_>>().join(","),
            cuts_to_metadata,
            is_metadata_only: first.is_metadata() && !cuts_to_metadata,
            is_yaml: first.format == Format::Yaml,
            is_pretty: first.is_pretty || query.is_true("pretty"),
            row_object: row_object.unwrap_or(RowObject::Metadata),
            needed_row_object: row_object.filter(|_| wants_table).map(needed),
            drops_managed_fields: first.drops_managed_fields,
            shard,
        })
    }

    /// The same with only the JSON among the media types, if the client accepts any.
    pub fn in_json(&self) -> Option<Self> {
        let json = self
            .accept
            .split(',')
            .filter(|it| it.starts_with(Format::Json.media_type()));
        let accept = json.collect::<Vec<_>>().join(",");
        (!accept.is_empty()).then(|| Self {
            accept,
            ..self.clone()
        })
    }

    /// `query` with the parameters that the filter needs.
    pub fn query(&self, query: &Query) -> Query {
        let query = query.with("pretty", "false");
        match self.needed_row_object {
            Some(RowObject::Whole) => query.with("includeObject", "Object"),
            Some(RowObject::Metadata) => query.with("includeObject", "Metadata"),
            Some(RowObject::None) | None => query,
        }
    }
}
