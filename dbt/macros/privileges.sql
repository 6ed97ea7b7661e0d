{# A companion table shows what its model holds, so it gets the privileges of the model and no others. #}

{# Apply the config `grants` to the model `table`, and give its existing `companions` the same privileges. #}
{% macro _apply_privileges(table, companions) %}
  {% for relation in [table] + (companions if target.type != 'postgres' else []) %}
    {% do apply_grants(relation, config.get('grants'), should_revoke=true) %}
  {% endfor %}
  {% do mixclust._copy_privileges(table) %}
{% endmacro %}


{% macro _copy_privileges(table) %}
  {% if target.type == 'postgres' %}
    {% call statement('privileges') %}{{ mixclust._build_privileges_statement(table) }}{% endcall %}
  {% endif %}
{% endmacro %}


{#
  Return the PostgreSQL statement that copies the owner and the privileges of `table` to its companion tables. Under
  row-level security, only a role that sees every row of the model sees theirs. It changes only what differs.
#}
{% macro _build_privileges_statement(table) %}
  {% set body %}
    declare
      model_table regclass := {{ mixclust._format_literal(table.render()) }};
      row_count bigint := (select count(*) from {{ table.render() }});
      command text;
    begin
      for command in
        with model as (select * from pg_catalog.pg_class where oid = model_table),
        companions as (
          select *, oid::regclass as name from pg_catalog.pg_class where oid in (
            {%- for companion in mixclust._list_companions(table) -%}
              to_regclass({{ mixclust._format_literal(companion.render()) }}){{ ', ' if not loop.last }}
            {%- endfor -%}
          )
        ),
        expected as (
          select distinct name, grantee, privilege_type, false as is_extra
          from companions, model, aclexplode(model.relacl) where grantee <> model.relowner
        ),
        actual as (
          select name, grantee, privilege_type, is_grantable as is_extra
          from companions, aclexplode(relacl) where grantee <> relowner
          union select name, grantee, privilege_type, true
          from companions join pg_catalog.pg_attribute on attrelid = name and not attisdropped, aclexplode(attacl)
          where grantee <> relowner
        ),
        changed as (select name from ((table actual except table expected) union (table expected except table actual)) as t),
        policies as (
          select name, polname from companions join pg_catalog.pg_policy on polrelid = name
          where polname ~ '^mixclust_model_rows_'
        ),
        unprotected as (
          select name from companions, model where (model.relrowsecurity or name in (select name from policies))
            and not (companions.relrowsecurity and (name, 'mixclust_model_rows_' || row_count) in (table policies))
        )
        select statement from (
          select 1, format('revoke all on %s from %s cascade', name, coalesce(nullif(grantee, 0)::regrole::text, 'public'))
          from actual where name in (table changed)
          union select 2, format('alter table %s owner to %s', name, model.relowner::regrole)
          from companions, model where companions.relowner <> model.relowner
          union select 3, format(
            'grant %s on %s to %s', privilege_type, name, coalesce(nullif(grantee, 0)::regrole::text, 'public'))
          from expected where name in (table changed)
          union select 4, format('drop policy %I on %s', polname, name) from policies where name in (table unprotected)
          union select 5, format(
            'create policy mixclust_model_rows_%1$s on %2$s for select using ((select count(*) from %3$s) = %1$s); '
            'alter table %2$s enable row level security', row_count, name, model_table)
          from unprotected
        ) as statements (step, statement) order by step
      loop
        execute command;
      end loop;
    end
  {% endset %}
  {{ return('do ' ~ mixclust._format_literal(body)) }}
{% endmacro %}
