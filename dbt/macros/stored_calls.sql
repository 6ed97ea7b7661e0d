{#
  The calls without the plugin. They read the companion tables that mixclust stores beside a model: listings, and the
  SQL of `predict` and `drift` as templates. Stored text is only joined, never rendered.
#}

{# Return the call `name` as a subquery. #}
{% macro _build_stored_call(name, arguments, options) %}
  {% set given = {} %}
  {% for option, value in options.items() if value is not none %}{% do given.update({option: value}) %}{% endfor %}
  {% set supported = {
    'predict': ['object_id', 'as_of', 'prefix', 'outputs'], 'drift': ['object_id', 'as_of'],
    'clusters': [], 'profile': [], 'stability': [],
  } %}
  {% if name not in supported %}
    {% do mixclust.require_plugin(name) %}
  {% elif 'source' in given %}
    {% do mixclust.require_plugin(name ~ ' with a source') %}
  {% endif %}
  {% for option in given if option not in supported[name] %}
    {% do mixclust._raise_error(
      name ~ " has no option '" ~ option ~ "' here. Its options are: " ~ (supported[name] | join(', ') or 'none') ~ ".") %}
  {% endfor %}
  {% set table = arguments.model %}
  {% if table.identifier is not defined %}
    {% do mixclust._raise_error("model must be a ref() or a source(), but it is '" ~ table ~ "'.") %}
  {% endif %}

  {% set template = mixclust._fetch_template(table, name ~ ('_as_of' if 'as_of' in given else '')) %}
  {% if template is none and 'as_of' in given and mixclust._fetch_template(table, name) is not none %}
    {% do mixclust._raise_error("as_of applies to objects, but " ~ table.identifier ~ " clusters rows; remove it.") %}
  {% elif template is none and flags.WHICH in ('compile', 'generate') %}
    {# `dbt compile` and `dbt docs generate` run no model, and must work before the first fit. #}
    {{ return('(select * from ' ~ mixclust._get_companion(table, name).render() ~ ')') }}
  {% elif template is none %}
    {% do mixclust._raise_error(
      table.identifier ~ " has no stored model with companion tables yet; run `mixclust dbt build` to store them.") %}
  {% elif 'error' in template %}
    {% do mixclust._raise_error(name ~ " of " ~ table.identifier ~ " cannot run as plain SQL. " ~ template.error) %}
  {% elif 'sql' not in template %}
    {{ return('(select * from ' ~ mixclust._get_companion(table, name).render() ~ ')') }}
  {% endif %}
  {% if name == 'drift' and target.type == 'postgres' %}
    {# The query has hundreds of expressions over a few rows each, which take longer to compile than to run. #}
    {% do run_query("select set_config('jit', 'off', true)") %}
  {% endif %}
  {{ return('(' ~ mixclust._fill_template(template, arguments.source, given) ~ ')') }}
{% endmacro %}


{% macro _get_companion(table, name) %}
  {{ return(table.incorporate(path={'identifier': table.identifier ~ '__mixclust_' ~ name}, type='table')) }}
{% endmacro %}


{# Raise an error if the name of the model `table` leaves no room for the suffix of a companion table. #}
{% macro _validate_name_length(table) %}
  {% set max_length = {'postgres': 63, 'redshift': 127}.get(target.type, 255) - '__mixclust_stability' | length %}
  {% if table.identifier | length > max_length %}
    {% do mixclust._raise_error(
      "The name " ~ table.identifier ~ " has " ~ table.identifier | length ~ " characters, but its companion tables allow "
      ~ max_length ~ " on " ~ target.type ~ "; give the model a shorter name or alias.") %}
  {% endif %}
{% endmacro %}


{% macro _list_companions(table) %}
  {% set relations = [] %}
  {% for name in ('clusters', 'profile', 'stability', 'queries') %}
    {% do relations.append(mixclust._get_companion(table, name)) %}
  {% endfor %}
  {{ return(relations) }}
{% endmacro %}


{% macro _list_existing_companions(table) %}
  {% set relations = [] %}
  {% for relation in mixclust._list_companions(table) if load_cached_relation(relation) is not none %}
    {% do relations.append(relation) %}
  {% endfor %}
  {{ return(relations) }}
{% endmacro %}


{# Return the stored template `name` of the model `table`, or none if there is none for its current model_id. #}
{% macro _fetch_template(table, name) %}
  {% set queries = mixclust._get_companion(table, 'queries') %}
  {% for relation in (table, queries) if load_cached_relation(relation) is none %}
    {{ return(none) }}
  {% endfor %}
  {% set query %}
    select body from {{ queries.render() }}
    where name = '{{ name }}'
      and model_id = (select max(stored.{{ mixclust._quote_identifier('model_id') }}) from {{ table.render() }} as stored)
    order by part
  {% endset %}
  {% set text = run_query(query).columns[0].values() | join %}
  {{ return(fromjson(text) if text else none) }}
{% endmacro %}


{# Return the SQL of `template` for `source` and `options`. #}
{% macro _fill_template(template, source, options) %}
  {% set object_id = mixclust._to_list(options.get('object_id', template.object_id)) %}
  {% if object_id | map('lower') | list != template.object_id | map('lower') | list %}
    {% do mixclust._raise_error(
      "object_id is " ~ object_id ~ ", but the fit had " ~ template.object_id ~ "; give the source those names.") %}
  {% endif %}
  {% set is_query = source is string and modules.re.match('(?is)\\s*(select|with|from|values)\\s', source) %}
  {% set parameters = {'source': '(\n' ~ source ~ '\n) as mixclust_source' if is_query else source | string} %}
  {% if 'as_of' in options %}
    {% do parameters.update(as_of=mixclust._format_epoch_seconds(options.as_of)) %}
  {% endif %}
  {% if 'outputs' in template %}
    {% do parameters.update(mixclust._format_outputs(template, options)) %}
  {% endif %}
  {% set parts = [] %}
  {% for part in template.sql %}{% do parts.append(part if loop.index is odd else parameters[part]) %}{% endfor %}
  {% set sql = parts | join %}
  {% if template.max_view_length and sql | length > template.max_view_length and config.get('materialized') == 'view' %}
    {% do mixclust._raise_error(
      "The query has " ~ sql | length ~ " characters, and a view in " ~ target.type ~ " may have "
      ~ template.max_view_length ~ "; set materialized='table'.") %}
  {% endif %}
  {{ return(sql) }}
{% endmacro %}


{# Return the parameters `output_items` and `output_names` for the options `outputs` and `prefix`. #}
{% macro _format_outputs(template, options) %}
  {% set items, names = [], [] %}
  {% for output in mixclust._to_list(options.get('outputs') or template.default_outputs) | map('lower') | unique %}
    {% set name = options.get('prefix', '') ~ output %}
    {% if output not in template.outputs %}
      {% do mixclust._raise_error(
        "There is no output '" ~ output ~ "'. The outputs of this model are " ~ template.outputs | join(', ') ~ ".") %}
    {% endif %}
    {# Each character outside ASCII counts as four bytes, the most that it can take. #}
    {% if template.max_name_length and modules.re.sub('[^ -~]', '____', name) | length > template.max_name_length %}
      {% do mixclust._raise_error(
        "prefix gives the output column '" ~ name ~ "', but " ~ target.type ~ " allows " ~ template.max_name_length
        ~ " bytes in a name; use a shorter prefix.") %}
    {% endif %}
    {% do names.append(mixclust._quote_plain_name(name)) %}
    {% do items.append(template.outputs[output] ~ ' AS ' ~ names[-1]) %}
  {% endfor %}
  {{ return({'output_items': items | join(',\n  '), 'output_names': names | join(', ')}) }}
{% endmacro %}


{# Return a date or timestamp as a double of seconds since 1970. The default time zone is UTC. #}
{% macro _format_epoch_seconds(value) %}
  {% set match = modules.re.match(
    '^(\\d{4}-\\d\\d-\\d\\d)(?:[T ](\\d\\d:\\d\\d(?::\\d\\d(?:\\.\\d+)?)?)(Z|[+-]\\d\\d:\\d\\d)?)?$', value | string) %}
  {% if not match %}
    {% do mixclust._raise_error("as_of must be a date such as '2024-12-31', but it is '" ~ value ~ "'.") %}
  {% endif %}
  {% set text = match.group(1) ~ 'T' ~ (match.group(2) or '00:00:00') ~ (match.group(3) or '+00:00') %}
  {{ return('(' ~ modules.datetime.datetime.fromisoformat(text).timestamp() ~ 'e0)') }}
{% endmacro %}
