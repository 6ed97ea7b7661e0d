{#
  The model's SELECT gives the rows to cluster, and its table holds the fitted model.

  The table has one more column than a model needs, `dbt_state`. Its first line holds, as JSON, the options
  and the SELECT of the fit and the watermark reached, so they are stored together with the model.

  The macros here decide what is due. The plugin or the command `mixclust dbt` then computes and stores it.
#}
{% materialization mixclust_model, default %}
  {% set table = this.incorporate(type='table') %}
  {% set existing = load_cached_relation(this) %}
  {% set has_plugin = mixclust._has_plugin() %}
  {% if not has_plugin %}{% do mixclust._validate_name_length(table) %}{% endif %}
  {% set configured = mixclust._build_configured_state() %}
  {% set stored = mixclust._fetch_stored_state(existing) %}
  {% set action = mixclust._resolve_action(stored, has_plugin or mixclust._is_run_by_command()) %}
  {% if action in ('keep', 'update') %}
    {% do mixclust._validate_unchanged(stored, configured) %}
  {% elif action == 'refit' and 'k' in stored.get('options', {}) and 'k' not in configured.options %}
    {% do exceptions.warn(
      "mixclust: k is now omitted, but a refit of " ~ model.name ~ " keeps its k. "
      ~ "To have k chosen, with new ids, use " ~ mixclust._format_command('reset') ~ ".") %}
  {% endif %}

  {{ run_hooks(pre_hooks, inside_transaction=false) }}
  {{ run_hooks(pre_hooks, inside_transaction=true) }}

  {% set plan = mixclust._build_plan(action, sql, stored or {}, configured, has_plugin) %}
  {% if has_plugin %}
    {% set companions = mixclust._run_plan_in_duckdb(table, existing, plan) %}
  {% else %}
    {% set companions = mixclust._run_plan_in_command(table, plan) %}
  {% endif %}
  {% set outcome = {'fit': 'FITTED', 'refit': 'REFITTED', 'update': 'UPDATED', 'keep': 'KEPT'}[plan.action] %}
  {% if outcome == 'KEPT' %}
    {% call noop_statement('main', outcome) %}-- The stored model stays as it is.{% endcall %}
  {% else %}
    {% do store_raw_result('main', message=outcome, code=outcome, rows_affected=-1) %}
  {% endif %}

  {{ run_hooks(post_hooks, inside_transaction=true) }}
  {% do mixclust._apply_privileges(table, companions) %}
  {% do persist_docs(table, model) %}
  {% do mixclust._commit_transaction() %}
  {{ run_hooks(post_hooks, inside_transaction=false) }}
  {% if post_hooks | rejectattr('transaction') | list %}
    {% do mixclust._copy_privileges(table) %}
    {% do mixclust._commit_transaction() %}
  {% endif %}
  {{ return({'relations': [table] + companions}) }}
{% endmaterialization %}


{# Return the action for this run: fit, refit, update or keep. #}
{% macro _resolve_action(stored, can_fit) %}
  {% set requested = var('mixclust_action', 'keep') %}
  {% if requested is mapping %}
    {% set models = graph.nodes.values() | selectattr('config.materialized', 'eq', 'mixclust_model')
                                         | map(attribute='name') | list %}
    {% for name in requested if name not in models %}
      {% do mixclust._raise_error(
        "mixclust_action names '" ~ name ~ "', which is not a mixclust_model. The choices are: "
        ~ models | join(', ') ~ ".") %}
    {% endfor %}
    {% set requested = requested.get(model.name, 'keep') %}
  {% endif %}
  {% if requested not in ('keep', 'refit', 'update', 'reset') %}
    {% do mixclust._raise_error(
      "mixclust_action must be keep, refit, update or reset, but it is '" ~ requested ~ "'.") %}
  {% endif %}
  {% if invocation_args_dict.get('empty') %}
    {% if stored is none %}
      {% do mixclust._raise_error(
        model.name ~ " has no stored model yet, and --empty gives it no rows to fit; build it once without --empty.") %}
    {% endif %}
  {% elif can_fit %}
    {{ return('fit' if stored is none or requested == 'reset' else 'refit' if should_full_refresh() else requested) }}
  {% elif stored is none %}
    {% do mixclust._raise_error(model.name ~ " has no stored model yet; run `mixclust dbt build` to fit it.") %}
  {% elif requested != 'keep' %}
    {% do mixclust._raise_error(
      "dbt alone cannot " ~ requested ~ " " ~ model.name ~ "; run " ~ mixclust._format_command(requested) ~ ".") %}
  {% elif should_full_refresh() %}
    {% do log("mixclust: " ~ model.name ~ " is kept. `mixclust dbt build --full-refresh` refits it.", info=true) %}
  {% endif %}
  {{ return('keep') }}
{% endmacro %}


{# Return the action, the SELECT of its `source`, the options of its call, and the state to store. #}
{% macro _build_plan(action, sql, stored, configured, has_plugin) %}
  {% set plan = {
    'action': 'keep', 'source': none, 'options': {},
    'old_names': stored.get('names', {}), 'state': dict(stored, names=configured.names),
  } %}
  {% if action == 'keep' %}
    {{ return(plan) }}
  {% endif %}
  {% set watermark = configured.options.get('watermark') %}
  {% if action == 'update' and not watermark %}
    {% do mixclust._raise_error(
      "An update of " ~ model.name ~ " needs a watermark to identify new rows. Refit it once with "
      ~ "'watermark': 'a column that grows, such as loaded_at' in meta.mixclust.") %}
  {% endif %}

  {% if config.get('sql_header') %}
    {% call statement('header') %}{{ config.get('sql_header') }}{% endcall %}
  {% endif %}
  {% set select = modules.re.sub(';\\s*$', '', sql) %}
  {% set rows = mixclust._create_source_view(select) if has_plugin else '(\n' ~ select ~ '\n) as mixclust_rows' %}
  {% set columns = mixclust._fetch_column_names(rows) %}
  {% if mixclust._has_model_columns(columns) %}
    {% do mixclust._raise_error(
      "The SELECT of a mixclust_model gives the rows to cluster, but that of " ~ model.name ~ " gives a fitted model. "
      ~ "Select the rows, and move the options to config(meta={'mixclust': {'options': {'k': 5} } }).") %}
  {% endif %}
  {% set source = 'select * from ' ~ rows %}
  {% set reached = none %}
  {% if watermark %}
    {% set column = mixclust._find_watermark_column(columns, watermark) %}
    {% set is_number = mixclust._needs_number_literal(rows, column) %}
    {% set condition = 'true' if action != 'update' else column ~ ' is not null' if stored.reached is none
                       else column ~ ' > ' ~ (stored.reached if is_number else mixclust._format_literal(stored.reached)) %}
    {% set reached = mixclust._fetch_max_text(rows ~ ' where ' ~ condition, column) %}
    {% if action == 'update' and reached is none %}
      {{ return(plan) }}
    {% elif reached is not none and not has_plugin %}
      {# The command reads a later snapshot. Rows that were loaded in between are left to the next update. #}
      {% set limit = reached if is_number else mixclust._format_literal(reached) %}
      {% set condition = condition ~ ' and (' ~ column ~ ' <= ' ~ limit ~ ' or ' ~ column ~ ' is null)' %}
    {% endif %}
    {% set source = source ~ ' where ' ~ condition %}
  {% endif %}

  {% if action == 'update' %}
    {% set given = mixclust._get_settings().get('options', {}) %}
    {% set options = {
      'object_id': given.get('object_id'), 'as_of': configured.options.get('as_of'),
      'new_objects': given.get('new_objects'),
    } %}
    {% set state = dict(plan.state, reached=reached) %}
  {% else %}
    {# The config is complete, so an option that was removed from it is not inherited. #}
    {% set options = dict(configured.options, inherit=false) %}
    {% do options.pop('watermark', none) %}
    {% if watermark and not options.get('include') %}
      {% do options.update(exclude=mixclust._to_list(options.get('exclude')) + [watermark]) %}
    {% endif %}
    {% set state = dict(configured, reached=reached) %}
  {% endif %}
  {{ return(dict(plan, action=action, source=source, options=options, state=state)) }}
{% endmacro %}


{# Return the quoted name of the one of `columns` that `watermark` names. #}
{% macro _find_watermark_column(columns, watermark) %}
  {% for name in columns if name | lower == watermark | lower %}
    {{ return(mixclust._quote_identifier(name)) }}
  {% endfor %}
  {% do mixclust._raise_error(
    "watermark names the column '" ~ watermark ~ "', which " ~ model.name ~ " does not select.") %}
{% endmacro %}


{# Return whether `column` is a number on BigQuery, which alone does not compare one with a string literal. #}
{% macro _needs_number_literal(rows, column) %}
  {{ return(target.type == 'bigquery' and run_query('select max(' ~ column ~ ') from ' ~ rows).rows[0][0] is number) }}
{% endmacro %}


{# Return the maximum of `column` as a string with all its digits, or none. #}
{% macro _fetch_max_text(rows, column) %}
  {% set value = 'max(' ~ column ~ ')' %}
  {% set text = 'cast(' ~ value ~ ' as ' ~ dbt.type_string() ~ ')' %}
  {% if target.type == 'snowflake' and run_query('select ' ~ value ~ ' from ' ~ rows).rows[0][0].hour is defined %}
    {% set text = "to_varchar(" ~ value ~ ", 'YYYY-MM-DD HH24:MI:SS.FF9 TZH:TZM')" %}
  {% endif %}
  {{ return(run_query('select ' ~ text ~ ' as max_text from ' ~ rows).rows[0][0]) }}
{% endmacro %}


{# Commit, also if no transaction is open, which `adapter.commit` alone rejects. #}
{% macro _commit_transaction() %}
  {% call statement('begin') %}select 1{% endcall %}
  {% do adapter.commit() %}
{% endmacro %}


{# Have the command run `plan`, if anything is due. Return the companion tables that exist. #}
{% macro _run_plan_in_command(table, plan) %}
  {% set is_due = plan.action != 'keep' or plan.old_names != plan.state.names
                  or mixclust._fetch_template(table, 'clusters') is none %}
  {% if is_due and mixclust._is_run_by_command() %}
    {# The other connection must see what the hooks did, and needs this one's locks. #}
    {% do mixclust._commit_transaction() %}
    {% do mixclust._send_request(dict(
      plan, adapter=target.type, name=model.name, table=table.render(), sql_header=config.get('sql_header'),
      privileges_statement=mixclust._build_privileges_statement(table) if target.type == 'postgres' else none,
      state=dict(plan.state, invocation_id=invocation_id))) %}
    {% if mixclust._fetch_stored_state(table).get('invocation_id') != invocation_id %}
      {% do mixclust._raise_error(
        "The command did not receive the request for " ~ model.name ~ "; check that every key in its meta is text.") %}
    {% endif %}
    {{ return(mixclust._list_companions(table)) }}
  {% elif is_due %}
    {% do exceptions.warn(
      "mixclust: The names of " ~ model.name ~ " have changed, or its companion tables are missing. "
      ~ "`mixclust dbt build` stores them, with no refit.") %}
  {% endif %}
  {{ return(mixclust._list_existing_companions(table)) }}
{% endmacro %}


{# Run `plan` with the plugin, in dbt's transaction. Return the companion tables that exist. #}
{% macro _run_plan_in_duckdb(table, existing, plan) %}
  {% if existing is not none and not existing.is_table %}
    {% call statement('drop_view') %}drop view {{ existing }}{% endcall %}
  {% endif %}
  {% if plan.action != 'keep' %}
    {% if plan.action == 'update' %}
      {% set result = mixclust.update_model(table, plan.source, **plan.options) %}
    {% else %}
      {% set result = mixclust.fit(plan.source, previous=table if plan.action == 'refit' else none, **plan.options) %}
    {% endif %}
    {% call statement('main') %}
      create or replace table {{ table }} as
      select *, case when line = 1 then {{ mixclust._format_literal(tojson(plan.state)) }} end as dbt_state
      from {{ result }}
    {% endcall %}
  {% endif %}
  {% do mixclust._update_cluster_names(table, plan.old_names, plan.state) %}
  {% if plan.action != 'keep' or plan.old_names != plan.state.names %}
    {# The macros call the plugin, so companion tables from an earlier run of the command would go stale. #}
    {% for relation in mixclust._list_existing_companions(table) %}
      {% do adapter.drop_relation(relation) %}
    {% endfor %}
  {% endif %}
  {{ return([]) }}
{% endmacro %}


{# Create a temporary view over `select`, and return its name. #}
{% macro _create_source_view(select) %}
  {% set view = mixclust._quote_identifier(model.name ~ '__mixclust_rows') %}
  {% call statement('rows') %}
    create or replace temp view {{ view }} as
    {{ select }}
  {% endcall %}
  {{ return(view) }}
{% endmacro %}


{# Apply changed cluster names without a refit. An unchanged name may belong to an id that a refit has retired. #}
{% macro _update_cluster_names(table, old_names, state) %}
  {% set new_names = state.names %}
  {% if not (old_names or new_names) %}
    {{ return(none) }}
  {% endif %}
  {% set query =
    "select cluster::varchar from " ~ table ~ " where kind = 'cluster' group by cluster order by cluster" %}
  {% set ids = run_query(query).columns[0].values() %}
  {% for id in new_names if id not in ids and new_names[id] != old_names.get(id) %}
    {% do mixclust._raise_error(
      "names has the id " ~ id ~ ", but the clusters of " ~ model.name ~ " are " ~ ids | join(', ') ~ ".") %}
  {% endfor %}
  {% call statement('names') %}
    {% for id in ids if id in old_names or id in new_names %}
      {% set name = mixclust._format_literal(new_names.get(id)) %}
      update {{ table }} set cluster_name = {{ name }}
      where kind = 'cluster' and cluster = {{ id }} and cluster_name is distinct from {{ name }};
    {% endfor %}
    {% if old_names != new_names %}
      update {{ table }} set dbt_state = {{ mixclust._format_literal(tojson(state)) }}
      where line = 1;
    {% endif %}
    select 1
  {% endcall %}
{% endmacro %}
